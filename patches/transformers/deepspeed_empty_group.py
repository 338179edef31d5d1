"""LoRA leaves Trainer's no-decay parameter group empty. DeepSpeed drops it after the schedule has counted it.

From torch 2.10 the schedule then refuses to step. The group is dropped before the schedule is made: cutting the
schedule's list short instead would give the wrong rate whenever the empty group comes first.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Let Trainer's schedule step when LoRA trains under DeepSpeed.",
    kind="crash",
    when=("transformers>=4.30,<5.1", "torch>=2.10", "deepspeed"),
    module="transformers.trainer",
    symptom="zip() argument 2 is longer than argument 1",
    errors=(r"lr_scheduler.py >> zip\(\) argument 2 is longer than argument 1",),
    remedy="Upgrade to transformers 5.1 or later.",
    upstream=("huggingface/transformers#43692",),
    needs=("accelerate", "peft"),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer.create_optimizer", drop_empty_groups)


def drop_empty_groups(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    made_here = trainer.optimizer is None
    optimizer = original(trainer, *args, **kwargs)
    if made_here and trainer.is_deepspeed_enabled and any(group["params"] for group in optimizer.param_groups):
        if not all(group["params"] for group in optimizer.param_groups):
            took_effect()
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    return optimizer


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models, oracle, reentry
    from compatshim.proof.setups import Setup

    rates = [oracle.LEARNING_RATE * (1 - step / reentry.STEPS) for step in range(reentry.STEPS)]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "lr_scheduler_type": "linear"}
    for setup in oracle.each(*(Setup(mode, lora=True) for mode in ("zero2", "zero1", "zero3"))):
        right = oracle.plain_loop(setup.model(), reentry.batches(), models.causal_loss, rates=rates)
        arguments = setup.arguments(device, folder, max_steps=reentry.STEPS, **settings)
        trainer = reentry.InOrderTrainer(setup.model(), arguments)
        trainer.train()
        right.assert_matched_by(trainer.model)
