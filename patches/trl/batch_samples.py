"""transformers 4.46 gave Trainer a `get_batch_samples`, a name that trl's preference trainers use for sampling text.

Trainer's call, which passes an iterator and a count, goes to Trainer's method. Any other stays with trl's.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Train DPO, KTO, CPO, ORPO and BCO with a trl older than 0.12 on transformers 4.46 and later.",
    kind="crash",
    when=("trl>=0.5,<0.12", "transformers>=4.46"),
    module="trl",
    symptom=("object has no attribute 'generate'", "get_batch_samples() takes 3 positional arguments"),
    errors=("get_batch_samples >> object has no attribute 'generate'", r"get_batch_samples\(\) takes 3 positional"),
    remedy="Upgrade to trl 0.12 or later.",
    upstream=("huggingface/trl#2292",),
    also=(
        "trl.trainer.bco_trainer",
        "trl.trainer.cpo_trainer",
        "trl.trainer.dpo_trainer",
        "trl.trainer.kto_trainer",
        "trl.trainer.orpo_trainer",
    ),
    needs=("accelerate", "peft"),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    for module in PATCH.also:
        method = module.rpartition(".")[2].partition("_")[0]
        edit.also(module, functools.partial(tell_apart, f"{method.upper()}Trainer"))


def tell_apart(class_name: str, edit: Editor) -> None:
    def route(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Iterator):
            took_effect()
            return super(getattr(edit.module, class_name), trainer).get_batch_samples(*args, **kwargs)
        return original(trainer, *args, **kwargs)

    edit.wrap(f"{class_name}.get_batch_samples", route)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    workloads.check("dpo", device, folder)
    if not PATCH.in_range:
        return
    trainer = workloads.trainer("dpo", device, folder)
    batch = next(iter(trainer.get_eval_dataloader()))
    from_policy, from_reference = trainer.get_batch_samples(trainer.model, batch)
    assert len(from_policy) == len(from_reference) == workloads.ROWS and isinstance(from_policy[0], str)
