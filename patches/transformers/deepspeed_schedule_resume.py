"""Under DeepSpeed, Trainer's own learning-rate schedule is neither saved nor restored, so it starts again on resume.

The schedule is wound forward to the engine's step count, which also serves checkpoints that are already written.
"""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Continue the learning-rate schedule when a DeepSpeed run resumes.",
    kind="silent",
    when=("transformers>=4.30,<4.33.3", "deepspeed"),
    module="transformers.trainer",
    symptom="the weights differ",
    remedy="Upgrade to transformers 4.33.3 or later.",
    upstream=("huggingface/transformers#25865", "huggingface/transformers#25863"),
    needs=("accelerate", "peft"),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._load_optimizer_and_scheduler", wind_the_schedule_forward)


def wind_the_schedule_forward(original: Original, trainer: Any, checkpoint: str | None) -> None:
    original(trainer, checkpoint)
    if checkpoint is None or not trainer.is_deepspeed_enabled:
        return
    engine, schedule = trainer.deepspeed, trainer.lr_scheduler
    if engine.lr_scheduler is not None or getattr(schedule, "last_epoch", None) != 0:
        return  # DeepSpeed restores its own schedule
    if isinstance(schedule, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return  # it follows a metric, not the step count
    for group, rate in zip(schedule.optimizer.param_groups, schedule.get_last_lr()):
        group["lr"] = rate  # some schedules compute each rate from the one before
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped yet
        for _ in range(engine.global_steps - engine.skipped_steps):
            schedule.step()
    say(f"the learning-rate schedule continues from step {schedule.last_epoch}, instead of starting again.")


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models, oracle, reentry
    from compatshim.proof.setups import Setup

    for setup in oracle.each(Setup("zero2", lora=True), Setup("zero3")):
        rates = [oracle.LEARNING_RATE * (1 - step / reentry.STEPS) for step in range(reentry.STEPS)]
        right = oracle.plain_loop(setup.model(), reentry.batches(), models.causal_loss, rates=rates)
        output = folder / setup.mode
        for checkpoint in (None, str(output / "checkpoint-1")):
            settings = {"lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": 1}
            arguments = setup.arguments(device, output, max_steps=reentry.STEPS, **settings)
            trainer = reentry.InOrderTrainer(setup.model(), arguments)
            trainer.train(resume_from_checkpoint=checkpoint)
            right.assert_matched_by(trainer.model)
