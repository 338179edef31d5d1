"""Outside ZeRO's own optimizers, backward no longer multiplies the loss by the loss scale, but the step still divides.

In float16 the update is too small by that scale, such as 65536. Up to 0.18.5 so is the update in bfloat16.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from ._optimizers import scales_the_loss

PATCH = Patch(
    summary="Apply the loss scale in half precision without ZeRO.",
    kind="silent",
    when=("deepspeed>=0.18.3,<0.21",),
    module="deepspeed.runtime.engine",
    symptom="times a plain loop's",
    remedy="Use a ZeRO stage, with gradients summed in the model's own precision.",
    upstream=("deepspeedai/DeepSpeed#8393", "deepspeedai/DeepSpeed#7839"),
    needs=("transformers", "accelerate", "torch>=2.4"),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedEngine.backward", scale_first)


def scale_first(original: Original, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = engine.optimizer
    scale = getattr(optimizer, "loss_scale_config", optimizer).cur_scale if scales_the_loss(optimizer) else 1
    if scale == 1:
        return original(engine, loss, *args, **kwargs)
    say("this release divides the gradients by a loss scale that it never applied; the loss is now scaled.")
    return original(engine, loss.float() * scale, *args, **kwargs) / scale


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import loops, oracle

    for half in oracle.each("fp16", "bf16"):
        loops.half_precision_loop(device, folder, "zero0", half).require()
