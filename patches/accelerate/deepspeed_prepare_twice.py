"""A second `prepare()` builds a second DeepSpeed engine, round the first or beside it, and the two share gradients."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Make a second prepare() of a DeepSpeed model harmless.",
    kind="crash",
    when=("accelerate>=0.21", "deepspeed"),
    module="accelerate.accelerator",
    symptom=("KeyError: tensor", "a second engine was built"),
    errors=("deepspeed/ >> KeyError: (tensor|Parameter containing)",),
    remedy="Prepare each model once.",
    needs=("transformers",),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator._prepare_deepspeed", keep_the_engine)


def keep_the_engine(original: Original, accelerator: Any, *objects: Any) -> Any:
    engines = [listed for listed in accelerator._models if hasattr(listed, "zero_optimization_stage")]
    engine = next((e for e in engines if any(item is e or item is e.module for item in objects)), None)
    if engine is None:
        return original(accelerator, *objects)
    known = prepared_with(accelerator, engine)
    if any(is_optimizer_or_scheduler(item) and id(item) not in known for item in objects):
        if any(item is engine for item in objects):
            took_effect()
            raise ValueError(
                "compatshim: this model is a DeepSpeed engine already, and an engine can't take another optimizer or "
                "scheduler. Prepare the model, the optimizer and the scheduler in one call."
            )
        return original(accelerator, *objects)  # a new engine is what the caller asks for
    took_effect()
    return tuple(known[id(item)] if id(item) in known else original(accelerator, item)[0] for item in objects)


def prepared_with(accelerator: Any, engine: Any) -> dict[int, Any]:
    """What the first prepare returned, by the id of each object and of what it wraps."""
    known = {id(engine): engine, id(engine.module): engine}
    for optimizer in accelerator._optimizers:
        if optimizer.optimizer is engine.optimizer:
            known.update({id(optimizer): optimizer, id(engine.basic_optimizer): optimizer})
    for scheduler in accelerator._schedulers:
        known.update({id(scheduler): scheduler, id(scheduler.scheduler): scheduler})
    return known


def is_optimizer_or_scheduler(item: object) -> bool:
    is_placeholder = type(item).__name__ in ("DummyOptim", "DummyScheduler")
    return is_placeholder or isinstance(item, torch.optim.Optimizer) or hasattr(item, "last_epoch")


def reproduce(device: str, folder: Path) -> None:
    from accelerate import Accelerator
    from accelerate.utils import DeepSpeedPlugin

    from compatshim.proof import models, oracle, twice
    from compatshim.proof.setups import Setup, zero_config

    accelerator, model = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=zero_config(2))), models.mlp()
    optimizer = oracle.sgd(model)
    engine, _ = accelerator.prepare(model, optimizer)
    assert accelerator.prepare(model, optimizer)[0] is engine, "a second engine was built"
    with oracle.stopped("engine already", "in one call"):
        accelerator.prepare(engine, oracle.sgd(model))
    for mode, again in oracle.each(("zero2", "the original"), ("zero2", "the wrapper"), ("zero3", "the wrapper")):
        twice.check(Setup(mode), again, device)
