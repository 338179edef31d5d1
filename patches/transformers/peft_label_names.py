"""Trainer reads the names of the labels from the signature of `PeftModel.forward`, which hides the base model's.

Without a `task_type` it finds none, so `evaluate()` gives no loss and no metrics to pick a best model by.
"""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Compute the evaluation loss of a peft model that has no task_type.",
    kind="silent",
    when=("transformers>=4.30,<4.55", "peft"),
    module="transformers.trainer",
    symptom="no eval_loss",
    remedy="Set label_names in TrainingArguments, or upgrade to transformers 4.55.",
    upstream=("huggingface/transformers#33420",),
    needs=("accelerate",),
)

say = announcer(__name__)
_corrected: weakref.WeakSet[Any] = weakref.WeakSet()


def apply(edit: Editor) -> None:
    edit.wrap("Trainer.__init__", ask_the_base_model)
    edit.wrap("Trainer.evaluation_loop", tell_at_first_use)


def ask_the_base_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    from transformers.utils import can_return_loss, find_labels

    original(trainer, *args, **kwargs)
    if hasattr(trainer.model, "get_base_model"):
        base = type(trainer.model.get_base_model())
        trainer.can_return_loss = trainer.can_return_loss or can_return_loss(base)
        if trainer.args.label_names is None and not trainer.label_names:
            trainer.label_names = find_labels(base)
            _corrected.add(trainer)


def tell_at_first_use(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer in _corrected and trainer.label_names:
        say(f"the peft model hides its labels from Trainer; evaluation now uses {trainer.label_names}.")
    return original(trainer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models, training
    from compatshim.proof.setups import Setup

    model, rows = models.with_lora(training.small_llama()), models.dataset(4)
    wanted = models.causal_loss(model, models.tokens(4)).item()
    metrics = training.QuietTrainer(model, Setup("ddp").arguments(device, folder, label_names=None), None).evaluate(
        rows
    )
    assert "eval_loss" in metrics, "evaluate() gave no eval_loss"
    assert abs(metrics["eval_loss"] - wanted) < 1e-4, f"the loss is {metrics['eval_loss']}, not {wanted}"
