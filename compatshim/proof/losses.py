"""Ways to compute a loss under Trainer. With accumulation, each must give the update of one batch of all the rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compatshim.proof import models, oracle, training
from compatshim.proof.measurement import Measurement
from compatshim.proof.setups import Setup
from compatshim.proof.training import ACCUMULATION, MICRO_BATCH, Batch, OrderedTrainer, Rows, next_token_loss
from compatshim.versions import holds

COUNTS_ALL_RANKS = "transformers>=4.46.2"


class MeanTrainer(OrderedTrainer):
    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **unused: Any) -> Any:
        return next_token_loss(model, inputs)


class CountingTrainer(OrderedTrainer):
    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        count = inputs["labels"].ne(-100).sum() if num_items_in_batch is None else num_items_in_batch
        return next_token_loss(model, inputs, reduction="sum") / count


class OwnStepTrainer(OrderedTrainer):
    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        loss = next_token_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss)
        return loss.detach() / self.args.gradient_accumulation_steps


class OldLossTrainer(OrderedTrainer):
    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False) -> Any:
        return super().compute_loss(model, inputs, return_outputs)


class OldStepTrainer(OrderedTrainer):
    def training_step(self, model: Any, inputs: Any) -> Any:
        return super().training_step(model, inputs)


class OldOwnStepTrainer(OldLossTrainer):
    def training_step(self, model: Any, inputs: Any) -> Any:
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss)
        return loss.detach() / self.args.gradient_accumulation_steps


def mean_of_outputs(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
    return nn.functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def class_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return nn.functional.cross_entropy(model(input_ids=batch["input_ids"]).logits, batch["labels"])


def class_rows(count: int) -> Rows:
    return [{"input_ids": row, "labels": row[0] % 2} for row in models.tokens(count)]


def unmasked_rows(count: int) -> Rows:
    return [{"input_ids": row, "labels": row} for row in models.tokens(count)]


def uneven_rows(count: int) -> Rows:
    rows = models.dataset(count)
    for index, row in enumerate(rows):
        row["labels"][: 1 + index % 7] = -100
    return rows


@dataclass(frozen=True)
class Loss:
    trainer: Callable[..., Any] = OrderedTrainer
    model: Callable[[], nn.Module] = training.small_llama
    rows: Callable[[int], Rows] = models.dataset
    plain: Callable[[nn.Module, Batch], torch.Tensor] = next_token_loss
    arguments: dict[str, Any] = field(default_factory=dict)
    needs: str = "transformers"


LOSSES = {
    "causal loss": Loss(),
    "uneven labels": Loss(rows=uneven_rows, needs=COUNTS_ALL_RANKS),
    "classification": Loss(model=training.small_bert, rows=class_rows, plain=class_loss),
    "label smoothing": Loss(
        plain=partial(next_token_loss, label_smoothing=0.1), arguments={"label_smoothing_factor": 0.1}
    ),
    "custom mean": Loss(MeanTrainer),
    "custom sum over count": Loss(CountingTrainer),
    "loss function": Loss(partial(OrderedTrainer, compute_loss_func=mean_of_outputs), needs="transformers>=4.46"),
    "custom step": Loss(OwnStepTrainer),
}
OLD_OVERRIDES = {
    "old compute_loss": Loss(OldLossTrainer),
    "old training_step": Loss(OldStepTrainer),
    "old custom step": Loss(OldOwnStepTrainer),
}
UNMASKED = {"Llama": Loss(rows=unmasked_rows), "GPT-2": Loss(model=training.small_gpt2, rows=unmasked_rows)}


def measure(loss: Loss, device: str, folder: Path, mode: str = "ddp", updates: int = 1) -> Measurement:
    """After one update, the ratio is the factor by which the gradient is wrong."""
    rows = loss.rows(updates * ACCUMULATION * MICRO_BATCH * training.ranks())
    right = oracle.plain_loop(loss.model(), training.windows(rows), loss.plain)
    settings = {"max_steps": updates, "gradient_accumulation_steps": ACCUMULATION, **loss.arguments}
    if training.ranks() > 1 and holds(COUNTS_ALL_RANKS):
        settings["average_tokens_across_devices"] = True
    arguments = Setup(mode).arguments(device, folder, **settings)
    trainer = loss.trainer(loss.model(), arguments, rows)
    trainer.train()
    measured = training.compare(trainer.model, right)
    logged = trainer.state.log_history[0]["loss"] / right.losses[0]
    if measured.right and abs(logged - 1) > 0.01:
        return dataclasses.replace(measured, fault=f"the logged loss is {logged:.2f} times a plain loop's")
    return measured


def require_all(table: dict[str, Loss], device: str, folder: Path, mode: str = "ddp") -> None:
    for name in oracle.each(*table):
        if holds(table[name].needs):
            measure(table[name], device, folder, mode, updates=2).require()
