"""DeepSpeed 0.16 gave its engine a `no_sync()`, and accelerate enters any that it finds while gradients accumulate.

ZeRO-2 and 3 refuse it, because they must reduce each micro batch. Before accelerate 1.8 the other stages fail too: the
engine is stepped inside it. The engine counts micro batches by itself, so it is simply not entered.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from compatshim import versions
from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Accumulate gradients under DeepSpeed 0.16 and later with an older accelerate.",
    kind="crash",
    when=("accelerate<1.9", "deepspeed>=0.16"),
    module="accelerate.accelerator",
    symptom="no_sync context manager",
    errors=("no_sync context manager is incompatible",),
    remedy="Upgrade to accelerate 1.9 or later.",
    upstream=("huggingface/accelerate#3481", "deepspeedai/DeepSpeed#6793"),
    needs=("transformers",),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator.no_sync", leave_it_to_the_engine)


def leave_it_to_the_engine(original: Original, accelerator: Any, model: Any) -> Any:
    is_engine = hasattr(type(model), "zero_optimization_partition_gradients")
    if is_engine and (model.zero_optimization_partition_gradients() or versions.holds("accelerate<1.8")):
        took_effect()
        return contextlib.nullcontext()
    return original(accelerator, model)


def reproduce(device: str, folder: Path) -> None:
    from accelerate import Accelerator, DeepSpeedPlugin

    from compatshim.proof import models, oracle
    from compatshim.proof.setups import own_share, start_afresh, zero_config

    steps = models.features(2, 3, 4)  # of three micro batches
    right = oracle.plain_loop(models.mlp(), steps, models.square_loss)
    for stage in oracle.each(2, 3, 1, 0):
        start_afresh()
        plugin = DeepSpeedPlugin(hf_ds_config=zero_config(stage, gradient_accumulation_steps=3))
        accelerator, model = Accelerator(gradient_accumulation_steps=3, deepspeed_plugin=plugin), models.mlp()
        engine, optimizer = accelerator.prepare(model, oracle.sgd(model))
        for rows in steps.flatten(0, 1):
            with accelerator.accumulate(engine):
                accelerator.backward(models.square_loss(engine, own_share(rows, device)))
                optimizer.step()
                optimizer.zero_grad()
        right.assert_matched_by(engine)
