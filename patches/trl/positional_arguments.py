"""transformers 4.46 put `compute_loss_func` in the middle of Trainer's arguments, and old trl passes them by position.

Its optimizers then arrive as the callbacks. That is how such a call is known, and the rest is moved along by one.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Build the DPO and reward trainers of a trl older than 0.8 on transformers 4.46 and later.",
    kind="crash",
    when=("trl<0.8", "transformers>=4.46"),
    module="transformers.trainer",
    symptom="cannot unpack non-iterable NoneType object",
    errors=("(?s)trl/trainer/.*transformers/trainer.py >> cannot unpack non-iterable NoneType object",),
    remedy="Upgrade to trl 0.8 or later.",
    needs=("accelerate", "peft"),
)

took_effect = marker(__name__)

LOSS_FUNCTION, OLD_OPTIMIZERS = 7, 9  # positions


def apply(edit: Editor) -> None:
    edit.wrap("Trainer.__init__", skip_the_loss_function)


def skip_the_loss_function(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if len(args) > OLD_OPTIMIZERS and are_optimizers(args[OLD_OPTIMIZERS]):
        took_effect()
        args = (*args[:LOSS_FUNCTION], None, *args[LOSS_FUNCTION:])
    original(trainer, *args, **kwargs)


def are_optimizers(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and (value[0] is None or hasattr(value[0], "param_groups"))


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    workloads.check("dpo", device, folder)
