"""To resume, Trainer reads `active_adapters`, which a PeftModel has only from peft 0.6.

Before that the name leads to an unrelated method of the base model.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Patch, marker

PATCH = Patch(
    summary="Resume an adapter of a peft older than 0.6 with transformers 4.41 and later.",
    kind="crash",
    when=("peft<0.6", "transformers>=4.41"),
    module="peft.peft_model",
    symptom="object of type 'method' has no len()",
    errors=("_load_from_checkpoint >> object of type 'method' has no len",),
    remedy="Upgrade to peft 0.6 or later.",
    needs=("accelerate",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.add("PeftModel.active_adapters", property(the_only_one))


def the_only_one(model: Any) -> list[str]:
    took_effect()
    return [model.active_adapter]


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    workloads.check("trainer", device, folder)
