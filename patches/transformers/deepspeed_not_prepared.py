"""transformers 5.1 starts the DeepSpeed engine only if the config names a scheduler. Otherwise backward finds none."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Start DeepSpeed when Trainer makes the schedule itself.",
    kind="crash",
    when=("transformers==5.1.*", "deepspeed"),
    module="transformers.trainer",
    symptom="'NoneType' object has no attribute 'backward'",
    errors=("accelerate/accelerator.py >> 'NoneType' object has no attribute 'backward'",),
    remedy="Upgrade to transformers 5.2 or later.",
    upstream=("huggingface/transformers#43780",),
    needs=("accelerate",),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._wrap_model", start_the_engine)


def start_the_engine(original: Original, trainer: Any, model: Any, training: bool = True, **kwargs: Any) -> Any:
    model = original(trainer, model, training, **kwargs)
    from_config = type(trainer.lr_scheduler).__name__ == "DummyScheduler"
    if training and trainer.is_deepspeed_enabled and model is trainer.model and not from_config:
        took_effect()
        model, trainer.optimizer = trainer.accelerator.prepare(model.train(), trainer.optimizer)
    return model


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import losses, resumes

    losses.measure(losses.LOSSES["causal loss"], device, folder, "zero3", updates=2).require()
    resumes.trainer_resume(device, folder, "zero2").require()
