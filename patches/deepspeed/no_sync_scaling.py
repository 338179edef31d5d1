"""Inside `no_sync`, the engine skips the division by the accumulation count along with the reduction.

`Accelerator.accumulate` runs all but the last micro-batch there under ZeRO-0 and 1, so they weigh too much.
"""

from __future__ import annotations

import functools
import inspect
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Divide the loss by the accumulation count inside no_sync too.",
    kind="silent",
    when=("deepspeed>=0.16.0,<0.18.3",),
    module="deepspeed.runtime.engine",
    symptom="times a plain loop's",
    remedy="Upgrade to DeepSpeed 0.19.6 or later.",
    needs=("transformers", "accelerate>=1.8"),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedEngine.backward", divide_as_outside)


def divide_as_outside(original: Original, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    if engine.inside_no_sync_ctxt and engine.enable_backward_allreduce and engine.gradient_accumulation_steps() > 1:
        asked = signature_of(original).bind(engine, loss, *args, **kwargs).arguments.get("scale_wrt_gas", True)
        if asked if engine.scale_wrt_gas is None else engine.scale_wrt_gas:
            say("inside no_sync this release doesn't divide the loss by the accumulation count; now it does.")
            loss = loss.float() / engine.gradient_accumulation_steps()
    return original(engine, loss, *args, **kwargs)


@functools.lru_cache(maxsize=1)
def signature_of(backward: Original) -> inspect.Signature:
    """DeepSpeed's profiling decorator hides it."""
    outer = inspect.unwrap(backward)
    return inspect.signature(inspect.getclosurevars(outer).nonlocals.get("func", outer))


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import loops, models, oracle
    from compatshim.proof.setups import engine_for

    for mode in oracle.each("zero1", "zero0", "zero2"):
        loops.accelerate_loop(device, folder, mode).require()
    if PATCH.in_range:
        engine = engine_for(models.mlp(), 0, gradient_accumulation_steps=2)
        weight = next(engine.parameters())
        with engine.no_sync():
            engine.backward(weight.sum(), scale_wrt_gas=False)
        assert torch.equal(weight.grad, torch.ones_like(weight)), "a loss that was scaled already is divided again"
