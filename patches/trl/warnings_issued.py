"""transformers 5.1 dropped `model.warnings_issued`, in which trl's trainers note that one warning is not wanted."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Patch, marker

PATCH = Patch(
    summary="Build trl's preference and online trainers on transformers 5.1 and later.",
    kind="crash",
    when=("trl>=0.13,<0.27.2", "transformers>=5.1"),
    module="transformers.modeling_utils",
    symptom="has no attribute 'warnings_issued'",
    errors=("has no attribute 'warnings_issued'",),
    remedy="Upgrade to trl 0.27.2 or later.",
    upstream=("unslothai/unsloth#7854",),
    needs=("accelerate", "peft"),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.add("PreTrainedModel.warnings_issued", OwnDict())


class OwnDict:
    """Gives each model a plain dict on first use."""

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is not None:
            took_effect()
        return self if model is None else vars(model).setdefault("warnings_issued", {})


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models, workloads

    trainer = workloads.trainer("dpo", device, folder)
    if PATCH.in_range:
        assert (trainer.model.warnings_issued, models.llama().warnings_issued) == ({"estimate_tokens": True}, {})
    workloads.check("sft", device, folder)
