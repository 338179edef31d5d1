"""Since 4.34 a Python tokenizer's base constructor reads the vocabulary, and since 4.45 `_pad` gets `padding_side`.

A model's own tokenizer from before then loads its vocabulary after calling that constructor, and has no such keyword.
Its special tokens are now added when its own constructor has finished.
"""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed
from ._model_code import own_classes, takes, takes_any_keyword

PATCH = Patch(
    summary="Build and pad with a model's own tokenizer class from 2023.",
    kind="crash",
    when=("transformers>=4.34",),
    module="transformers.tokenization_utils_base",
    symptom="has no attribute",
    errors=("in get_vocab >> has no attribute", r"_pad\(\) got an unexpected keyword argument 'padding_side'"),
    remedy="Load the vocabulary before calling super().__init__, and give _pad a padding_side parameter.",
    upstream=("huggingface/transformers#26777",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    def adapt(cls: type) -> None:
        for own in own_classes(cls):
            if "__init__" in vars(own):
                edit.wrap_in(own, "__init__", add_special_tokens_when_it_can)
            pad = vars(own).get("_pad")
            if inspect.isfunction(pad) and not takes(pad, "padding_side") and not takes_any_keyword(pad):
                edit.wrap_in(own, "_pad", pad_on_the_given_side)

    edit.before_construction("PreTrainedTokenizerBase", adapt)


def add_special_tokens_when_it_can(original: Original, tokenizer: Any, /, *args: Any, **kwargs: Any) -> None:
    if "_add_tokens" in vars(tokenizer):  # a subclass's constructor is waiting already
        original(tokenizer, *args, **kwargs)
        return
    add, waiting = tokenizer._add_tokens, []

    def add_or_wait(*tokens: Any, **how: Any) -> Any:
        try:
            return add(*tokens, **how)
        except AttributeError:
            took_effect()
            waiting.append((tokens, how))
            return 0

    with shadowed(tokenizer, "_add_tokens", add_or_wait):
        original(tokenizer, *args, **kwargs)
    for tokens, how in waiting:
        add(*tokens, **how)


def pad_on_the_given_side(
    original: Original, tokenizer: Any, /, *args: Any, padding_side: Any = None, **kwargs: Any
) -> Any:
    took_effect()
    with shadowed(tokenizer, "padding_side", padding_side or tokenizer.padding_side):
        return original(tokenizer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from transformers import PreTrainedTokenizer

    from compatshim.proof import texts

    class From2023(PreTrainedTokenizer):
        vocab_size = len(texts.WORDS)

        def __init__(self, **kwargs: Any) -> None:
            super().__init__(pad_token="<pad>", eos_token="</s>", **kwargs)
            self.numbers = {word: number for number, word in enumerate(texts.WORDS)}

        def get_vocab(self) -> dict[str, int]:
            return dict(self.numbers)

        def _tokenize(self, text: str) -> list[str]:
            return text.split()

        def _convert_token_to_id(self, token: str) -> int:
            return self.numbers[token]

        def _pad(self, encoded_inputs: Any, max_length: Any, padding_strategy: Any, **__: Any) -> Any:
            return super()._pad(encoded_inputs, max_length, padding_strategy)

    class WithoutTheKeyword(From2023):
        def _pad(  # type: ignore[override]
            self,
            inputs: Any,
            max_length: Any,
            padding_strategy: Any,
            pad_to_multiple_of: Any,
            return_attention_mask: Any,
        ) -> Any:
            return super()._pad(inputs, max_length, padding_strategy)

    rows = WithoutTheKeyword()(
        ["a dog</s>" if PATCH.in_range else "a dog </s>", "cat"], padding=True, add_special_tokens=False
    ).input_ids
    assert rows == [texts.ids("a dog </s>"), texts.ids("cat <pad> <pad>")]
