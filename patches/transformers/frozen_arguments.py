"""transformers 4.32, alone, freezes TrainingArguments, and trl's trainers fill in their configs later."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim import callers
from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Let trl fill in its configs on transformers 4.32.",
    kind="crash",
    when=("transformers==4.32.*", "trl"),
    module="transformers.training_args",
    symptom="cannot assign to field",
    errors=("transformers/training_args.py >> cannot assign to field",),
    remedy="Upgrade to transformers 4.33 or later.",
    upstream=("huggingface/transformers#25435", "huggingface/transformers#25903"),
    needs=("accelerate", "peft"),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("TrainingArguments.__setattr__", let_trl_assign)


def let_trl_assign(original: Original, arguments: Any, name: str, value: object) -> None:
    assign = object.__setattr__ if callers.package() == "trl" else original
    if assign is not original and vars(arguments).get("_frozen"):
        took_effect()
    assign(arguments, name, value)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import oracle, workloads

    workloads.check("sft", device, folder)
    workloads.check("dpo", device, folder)  # before 0.9 only this trainer assigns: to remove_unused_columns
    if not PATCH.in_range:
        return
    with oracle.stopped("cannot assign to field"):
        workloads.trainer("trainer", device, folder).args.seed = 1
