"""In bfloat16 without ZeRO, the engine leaves it to the optimizer to clear the gradients, and this one doesn't.

Each update then holds the gradients of all earlier ones.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from ._optimizers import scales_the_loss

PATCH = Patch(
    summary="Clear the gradients after each bfloat16 update without ZeRO.",
    kind="silent",
    when=("deepspeed>=0.17.6,<0.18.6",),
    module="deepspeed.runtime.engine",
    symptom="times a plain loop's",
    remedy="Upgrade to DeepSpeed 0.18.6 or later, or use a ZeRO stage.",
    upstream=("deepspeedai/DeepSpeed#7839",),
    needs=("transformers", "accelerate"),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedEngine._take_model_step", clear_afterwards)


def clear_afterwards(original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    if engine.bfloat16_enabled() and not engine.zero_optimization() and scales_the_loss(engine.optimizer):
        say("this release keeps bfloat16 gradients from one update to the next; they are now cleared.")
        engine.optimizer.zero_grad()


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import loops

    loops.half_precision_loop(device, folder, "zero0").require()
