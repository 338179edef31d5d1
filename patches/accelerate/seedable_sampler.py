"""Trainer passes `use_seedable_sampler` to Accelerator, which has it only from accelerate 0.26.

accelerate 0.24 and 0.25 always use that sampler, and older releases never do. Either way each row comes once an epoch,
and Trainer already resumes the order as each of those releases needs.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim import versions
from compatshim.patch import Editor, Original, Patch, announcer, marker

PATCH = Patch(
    summary="Accept Accelerator(use_seedable_sampler=...) before accelerate 0.26.",
    kind="crash",
    when=("accelerate<0.26", "transformers>=4.38"),
    module="accelerate.accelerator",
    symptom="unexpected keyword argument 'use_seedable_sampler'",
    errors=("unexpected keyword argument 'use_seedable_sampler'",),
    remedy="Upgrade to accelerate 0.26 or later.",
    upstream=("huggingface/accelerate#2551",),
    needs=("peft",),
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator.__init__", accept)


def accept(original: Original, *args: Any, use_seedable_sampler: bool | None = None, **kwargs: Any) -> None:
    if use_seedable_sampler is not None:
        took_effect()
    seedable = versions.holds("accelerate>=0.24")
    if use_seedable_sampler not in (None, seedable):
        say(
            f"this accelerate shuffles as with use_seedable_sampler={seedable}, so the rows come in another order than "
            "from accelerate 0.26 on."
        )
    original(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from transformers import Trainer, TrainingArguments

    from compatshim.proof import models, oracle, workloads

    workloads.check("trainer", device, folder)

    def train(checkpoint: str | None) -> oracle.Weights:
        settings = {"per_device_train_batch_size": 2, "save_steps": 4, "optim": "sgd", "learning_rate": 0.1}
        arguments = TrainingArguments(
            str(folder), num_train_epochs=2, use_cpu=device == "cpu", report_to=[], **settings
        )
        trainer = Trainer(models.llama(), arguments, train_dataset=models.dataset(6))
        trainer.train(checkpoint)
        return oracle.weights(trainer.model)

    whole, resumed = train(None), train(str(folder / "checkpoint-4"))
    assert oracle.distance(whole, resumed) < 1e-5, "a run resumed inside an epoch sees other rows"
