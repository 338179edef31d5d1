"""Tokenizers have lost `pad_to_max_length=True`. A fast one of transformers 4 raises; the others don't pad."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim import era
from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Pad and truncate for a tokenizer's pad_to_max_length=True.",
    kind="silent",
    when=("transformers>=4.52",),
    module="transformers.tokenization_utils_base",
    symptom=("unexpected keyword argument 'pad_to_max_length'", "not padded and truncated"),
    errors=("unexpected keyword argument 'pad_to_max_length'",),
    remedy='Pass padding="max_length" and truncation=True.',
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("PreTrainedTokenizerBase._get_padding_truncation_strategies", pad_to_the_length)


def pad_to_the_length(original: Original, tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("pad_to_max_length", False) and not args and not kwargs.get("padding"):
        say("the removed pad_to_max_length=True pads and truncates as it did")
        era.note("pad_to_max_length", "transformers 4.51")
        kwargs["padding"] = "longest" if kwargs.get("max_length") is None else "max_length"
        if kwargs.get("truncation") is None:
            kwargs["truncation"] = kwargs.get("max_length") is not None
    return original(tokenizer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import texts

    tokenizer, lines = texts.tokenizer(), ["cat", "a red dog"]
    rows = tokenizer(lines, max_length=2, pad_to_max_length=True, truncation=True).input_ids
    assert rows == [texts.ids("cat <pad>"), texts.ids("a red")], f"the rows are not padded and truncated: {rows}"
    assert tokenizer(lines, pad_to_max_length=True).input_ids[0] == texts.ids("cat <pad> <pad>")
    assert tokenizer(lines, pad_to_max_length=False).input_ids[0] == texts.ids("cat")
