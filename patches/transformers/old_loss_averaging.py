"""Until 4.45, each micro-batch's loss was its own mean, and all of them counted equally. Now each token does.

Today's is the better average, but it gives other losses and weights than the script had.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Average the loss over micro-batches, not tokens, as the script's own transformers did.",
    kind="legacy",
    when=("transformers>=4.46",),
    written_for="transformers<4.46",
    module="transformers.trainer",
    symptom="differ from a plain loop's",
    remedy="Accept the average over tokens.",
    upstream=("huggingface/transformers#34191",),
    needs=("accelerate",),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    if edit.has("Trainer._get_num_items_in_batch"):  # evaluation counts too
        edit.wrap("Trainer._get_num_items_in_batch", count_nothing)
    edit.wrap("Trainer.get_batch_samples", drop_the_count)


def count_nothing(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(trainer, *args, **kwargs) if callable(trainer.compute_loss_func) else None


def drop_the_count(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    batches, count = original(trainer, *args, **kwargs)
    if callable(trainer.compute_loss_func):  # that came with the count, so the script is newer than declared
        return batches, count
    if len(batches) > 1 or trainer.args.world_size > 1:
        say("the loss is averaged over micro-batches, as in the transformers that the script was written for.")
    return batches, None


def reproduce(device: str, folder: Path) -> None:
    from transformers import Trainer, TrainingArguments

    from compatshim.proof import models, oracle

    rows = models.dataset(4)
    for length, row in enumerate(rows):
        row["labels"][2 + length :] = -100

    def mean_of_means(model: Any, batch: Any) -> Any:
        return sum(model(**{name: value[None] for name, value in row.items()}).loss for row in batch) / len(batch)

    settings = {"optim": "sgd", "learning_rate": oracle.LEARNING_RATE, "max_grad_norm": 9e9, "max_steps": 1}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "save_strategy": "no"}
    trainer = Trainer(
        models.llama(),
        TrainingArguments(str(folder), use_cpu=device == "cpu", report_to=[], **settings),
        train_dataset=rows,
    )
    loss, plain = trainer.train().training_loss, oracle.plain_loop(models.llama(), [rows], mean_of_means)
    plain.assert_matched_by(trainer.model)
    plain.assert_losses([loss])
