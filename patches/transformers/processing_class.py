"""trl 0.12 hands its tokenizer to Trainer as `processing_class`, and accepts releases that only know `tokenizer`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Accept Trainer(processing_class=...) before transformers 4.46.",
    kind="crash",
    when=("transformers<4.46", "trl>=0.12"),
    module="transformers.trainer",
    symptom="unexpected keyword argument 'processing_class'",
    errors=(r"Trainer.__init__\(\) got an unexpected keyword argument 'processing_class'",),
    remedy="Upgrade to transformers 4.46.",
    upstream=("huggingface/trl#2162", "shibing624/MedicalGPT#444"),
    needs=("accelerate", "peft"),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer.__init__", pass_as_tokenizer)
    edit.add("Trainer.processing_class", property(lambda trainer: trainer.tokenizer, set_tokenizer))


def pass_as_tokenizer(original: Original, *args: Any, processing_class: Any = None, **kwargs: Any) -> None:
    renamed = {} if processing_class is None else {"tokenizer": processing_class}
    if renamed:
        took_effect()
    original(*args, **kwargs, **renamed)


def set_tokenizer(trainer: Any, tokenizer: Any) -> None:
    trainer.tokenizer = tokenizer


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    workloads.check("dpo", device, folder)
    assert (folder / "dpo" / "final" / "tokenizer_config.json").exists(), "the tokenizer was accepted but dropped"
