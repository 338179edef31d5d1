"""Tokenizers have lost `encode_plus`, `batch_encode_plus`, `as_target_tokenizer`, `additional_special_tokens` and more.

`apply_chat_template` now returns a dict of tensors, where it returned the ids. An old script gets the ids.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compatshim import callers
from compatshim.patch import Editor, OldDefault, Original, Patch, marker

from .._members import Restored, restore_members

PATCH = Patch(
    summary="Give tokenizers back encode_plus, batch_encode_plus and their other removed methods.",
    kind="crash",
    when=("transformers>=5.0",),
    module="transformers.tokenization_utils_base",
    symptom="has no attribute",
    errors=(
        "has no attribute '?((batch_)?encode_plus|as_target_tokenizer|additional_special_tokens(_ids)?|"
        r"prepare_seq2seq_batch|build_inputs_with_special_tokens)\b",
    ),
    remedy="Call the tokenizer itself, with text_target= for labels, and pass return_dict to apply_chat_template.",
    upstream=("open-compass/opencompass#2635",),
)

took_effect = marker(__name__)

LAST, BASE = "transformers 4.57", "PreTrainedTokenizerBase"
BARE_IDS = OldDefault("apply_chat_template returns ids", "transformers<5.0")


def apply(edit: Editor) -> None:
    methods = (encode_plus, batch_encode_plus, as_target_tokenizer, prepare_for_model, truncate_sequences)
    methods += (build_inputs_with_special_tokens, create_token_type_ids_from_sequences)  # type: ignore[assignment]
    members = {method.__name__: method for method in methods} | {
        "prepare_seq2seq_batch": prepare_seq2seq_batch,
        "additional_special_tokens": alias("extra_special_tokens"),
        "additional_special_tokens_ids": alias("extra_special_tokens_ids"),
        "all_special_tokens_extended": property(lambda self: self.all_special_tokens),
        "special_tokens_map_extended": property(lambda self: self.special_tokens_map),
        "sanitize_special_tokens": lambda self: self.add_tokens(self.all_special_tokens, special_tokens=True),
    }
    restore_members(edit, BASE, LAST, members)
    edit.wrap(f"{BASE}.__getattr__", hide_from_probes)
    edit.wrap(f"{BASE}.add_special_tokens", take_the_old_keyword)
    edit.wrap(f"{BASE}.apply_chat_template", return_bare_ids)
    edit.old_default(BARE_IDS)


def alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, tokens: setattr(self, name, tokens))


def hide_from_probes(original: Original, tokenizer: Any, name: str) -> Any:
    """When a descriptor raises AttributeError, the original returns the descriptor itself."""
    found = original(tokenizer, name)
    if isinstance(found, Restored):
        raise AttributeError(f"{type(tokenizer).__name__} has no attribute {name}")
    return found


def take_the_old_keyword(original: Original, tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    old = "replace_additional_special_tokens"
    if old in kwargs and callers.of_keyword().admit(old, LAST):
        took_effect()
        kwargs["replace_extra_special_tokens"] = kwargs.pop(old)
    return original(tokenizer, *args, **kwargs)


def return_bare_ids(original: Original, tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    asks_for_more = "return_dict" in kwargs or kwargs.get("return_assistant_tokens_mask")
    if BARE_IDS.wanted and not asks_for_more and kwargs.get("tokenize", True) and callers.is_script():
        BARE_IDS.announce()
        kwargs["return_dict"] = False
    return original(tokenizer, *args, **kwargs)


def encode_plus(self: Any, text: Any, text_pair: Any = None, add_special_tokens: bool = True, **kwargs: Any) -> Any:
    """A list is one text here, of tokens or of ids, and not a batch."""
    if isinstance(text, str) or kwargs.get("is_split_into_words"):
        return self(text, text_pair, add_special_tokens=add_special_tokens, **kwargs)
    first, second = (ids_of(self, part) for part in (text, text_pair))
    return self.prepare_for_model(first, second, add_special_tokens, prepend_batch_axis=True, **kwargs)


def batch_encode_plus(self: Any, batch_text_or_text_pairs: Any, add_special_tokens: bool = True, **kwargs: Any) -> Any:
    rows = list(batch_text_or_text_pairs)
    inner = rows[0][0] if rows and kwargs.get("is_split_into_words") and rows[0] else rows[0] if rows else ""
    texts = [rows] if isinstance(inner, str) else [list(side) for side in zip(*rows)]
    return self(*texts, add_special_tokens=add_special_tokens, **kwargs)


def prepare_seq2seq_batch(self: Any, src_texts: Any, tgt_texts: Any = None, **kwargs: Any) -> Any:
    for language in ("src_lang", "tgt_lang"):
        if language in kwargs:
            setattr(self, language, kwargs.pop(language))
    return self(src_texts, text_target=tgt_texts, **{"padding": "longest", "truncation": True, **kwargs})


def ids_of(tokenizer: Any, tokens: Any) -> Any:
    if isinstance(tokens, str):
        return tokenizer.encode(tokens, add_special_tokens=False)
    return tokenizer.convert_tokens_to_ids(tokens) if tokens and isinstance(tokens[0], str) else tokens


@contextlib.contextmanager
def as_target_tokenizer(self: Any) -> Iterator[None]:
    getattr(self, "_switch_to_target_mode", lambda: None)()
    self._in_target_context_manager = True
    try:
        yield
    finally:
        self._in_target_context_manager = False
        getattr(self, "_switch_to_input_mode", lambda: None)()


def laid_out(tokenizer: Any, first: list[int], second: list[int] | None) -> list[tuple[int, int]]:
    """Each id with its type. Where the special tokens go is read from the encoding of a sample."""
    word = tokenizer.unk_token or tokenizer.eos_token or "a"
    sample = tokenizer(word, None if second is None else word).encodings[0]
    parts, result = {0: first, 1: second}, []
    for token, kind, part in zip(sample.ids, sample.type_ids, sample.sequence_ids):
        result += [(own, kind) for own in ([token] if part is None else parts.pop(part, None) or ())]
    return result


def build_inputs_with_special_tokens(self: Any, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
    return [token for token, _ in laid_out(self, token_ids_0, token_ids_1)]


def create_token_type_ids_from_sequences(self: Any, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
    return [kind for _, kind in laid_out(self, token_ids_0, token_ids_1)]


def truncate_sequences(self: Any, *args: Any, **kwargs: Any) -> Any:
    return python_backend().truncate_sequences(self, *args, **kwargs)


def prepare_for_model(self: Any, *args: Any, **kwargs: Any) -> Any:
    return python_backend().prepare_for_model(self, *args, **kwargs)


def python_backend() -> Any:
    """It still has these methods, and they need nothing else of it."""
    return importlib.import_module("transformers.tokenization_python").PythonBackend


def reproduce(device: str, folder: Path) -> None:
    from tokenizers.processors import TemplateProcessing

    from compatshim.proof import texts

    tokenizer = texts.tokenizer(chat_template="{% for turn in messages %}{{ turn.content }} {% endfor %}")
    special = [("<s>", texts.BOS), ("</s>", texts.EOS)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", "<s> $A </s> $B:1", special)
    pair = tokenizer("the cat", "a dog", return_token_type_ids=True)
    assert tokenizer.encode_plus("the cat", max_length=4, pad_to_max_length=True).input_ids == texts.ids(
        "<s> the cat <pad>"
    )
    assert tokenizer.batch_encode_plus([("the cat", "a dog")]).input_ids == [pair.input_ids]
    if not PATCH.in_range:  # the rest held only for slow tokenizers
        return
    assert tokenizer.encode_plus(["the", "cat"], ["a", "dog"], return_token_type_ids=True).data == pair.data
    assert tokenizer.prepare_for_model(texts.ids("a red dog"), max_length=3, truncation=True).input_ids == texts.ids(
        "<s> a red"
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<new>"]}, replace_additional_special_tokens=False)
    assert tokenizer.additional_special_tokens_ids == [len(texts.WORDS)]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a dog"}]) == texts.ids("a dog")
