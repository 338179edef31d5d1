"""ZeRO-2 keeps only the last micro-batch of each accumulation.

After each backward it asks whether `averaged_gradients` is set to decide between starting a sum and adding to it,
but the sum lives in `all_grad_tensors`, and `averaged_gradients` stays empty until the update.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Keep every micro-batch's gradient under ZeRO-2 accumulation.",
    kind="silent",
    when=("deepspeed>=0.17.6,<0.18.3",),
    module="deepspeed.runtime.zero.stage_1_and_2",
    symptom="the weights differ",
    remedy="Upgrade to DeepSpeed 0.18.4 or later.",
    upstream=("deepspeedai/DeepSpeed#7718", "huggingface/accelerate#3877"),
    needs=("transformers", "accelerate"),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue", add_to_the_sum)


def add_to_the_sum(original: Original, zero: Any) -> Any:
    sums = {index: tensors for index, tensors in zero.all_grad_tensors.items() if tensors is not None}
    if sums:
        say("this DeepSpeed release keeps only the last micro-batch under ZeRO-2; all of them are now accumulated.")
    zero.averaged_gradients.update(sums)
    result = original(zero)
    for index, tensors in sums.items():
        if zero.averaged_gradients[index] is tensors:  # not yet the update
            zero.averaged_gradients[index] = None
    return result


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import models, oracle
    from compatshim.proof.setups import engine_for

    data = models.features(2, 3, 2, 2)  # update, micro-batch, rank, row
    right = oracle.plain_loop(models.mlp(), data, models.square_loss)
    for stage, bucket in oracle.each((2, 10_000), (2, 20), (1, 20)):
        engine = engine_for(models.mlp(), stage, zero={"reduce_bucket_size": bucket}, gradient_accumulation_steps=3)
        for rows in data.flatten(0, 1)[:, torch.distributed.get_rank()]:
            engine.backward(models.square_loss(engine, rows.to(device)))
            engine.step()
        right.assert_matched_by(engine)
