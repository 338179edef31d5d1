"""With the optimizer offloaded, ZeRO-2 keeps the running sum of gradients on the CPU, and writes only the first there.

The update holds the first and the last micro-batch of each accumulation, and none of those between.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed

PATCH = Patch(
    summary="Keep every micro-batch's gradient under ZeRO-2 with optimizer offload.",
    kind="silent",
    when=("deepspeed>=0.15.2,<0.19",),
    module="deepspeed.runtime.zero.stage_1_and_2",
    symptom="times a plain loop's",
    remedy="Upgrade to DeepSpeed 0.19 or later.",
    upstream=("deepspeedai/DeepSpeed#7967", "deepspeedai/DeepSpeed#6550"),
    cost="Each micro-batch but the last copies its gradients to the CPU, as in other releases.",
    needs=("transformers", "accelerate"),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedZeroOptimizer.async_accumulate_grad_in_cpu_via_gpu", write_the_sum_back)


def write_the_sum_back(original: Original, zero: Any, param: Any) -> None:
    original(zero, param)
    if zero.micro_step_id > 0 and not zero.is_gradient_accumulation_boundary:
        say("with offload this release keeps only the first and last micro-batch; all of them are now accumulated.")
        with shadowed(zero, "micro_step_id", 0):  # for a first micro-batch, it only copies
            original(zero, param)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import loops, oracle

    for mode in oracle.each("zero2", "zero1"):
        loops.offloaded_loop(device, folder, mode).require()
