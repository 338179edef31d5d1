"""With bfloat16 weights and float32 sums, the engine averages the ranks' sums before it adds the last micro-batch.

Each rank then updates its share of the weights with only its own gradient of that micro-batch.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed

PATCH = Patch(
    summary="Average the last micro-batch too when bfloat16 gradients are summed in float32.",
    kind="silent",
    when=("deepspeed>=0.18.5,<0.19",),
    module="deepspeed.runtime.engine",
    symptom="times a plain loop's",
    remedy="Upgrade to DeepSpeed 0.19 or later.",
    upstream=("deepspeedai/DeepSpeed#7985",),
    needs=("transformers", "accelerate"),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedEngine._backward_epilogue", add_before_averaging)


def add_before_averaging(original: Original, engine: Any) -> Any:
    optimizer = engine.optimizer
    if type(optimizer).__name__ != "BF16_Optimizer" or optimizer.immediate_grad_update or engine.dp_world_size == 1:
        return original(engine)
    say("this release leaves the last micro-batch's gradient on its rank; it is now averaged with the others.")
    optimizer.backward_epilogue()
    with shadowed(optimizer, "backward_epilogue", lambda: None):
        return original(engine)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import loops

    loops.half_precision_loop(device, folder, "zero1", data_types={"grad_accum_dtype": "fp32"}).require()
