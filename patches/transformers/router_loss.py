"""A mixture-of-experts model adds its router's balancing loss, a mean, to a loss that is a share of the accumulation.

Nothing divides the router's part, so its weight grows with the accumulation count and with the number of ranks.
The correction rests on what `transformers.loss_scaling` sees, and is off without it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

from ._loss_run import running
from ._watched_count import Use

PATCH = Patch(
    summary="Keep the router's balancing loss at its weight under accumulation.",
    kind="silent",
    when=("transformers>=4.46,<5.28", "torch>=2.1"),
    module="transformers.trainer",
    symptom="times a plain loop's",
    remedy="Divide router_aux_loss_coef by the accumulation count and the number of ranks.",
    needs=("accelerate",),
    ranks=2,
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer.compute_loss", average_the_router_loss)


def average_the_router_loss(
    original: Original, trainer: Any, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
) -> Any:
    run = running.get(trainer.accelerator)
    coefficient = run and run.step and "labels" in inputs and router_coefficient(run.model)
    if not run or not run.step or not coefficient or run.loss_function or trainer.label_smoother:
        return original(trainer, model, inputs, return_outputs, *args, **kwargs)
    loss, outputs = original(trainer, model, inputs, True, *args, **kwargs)
    balance: Any = outputs.get("aux_loss") if isinstance(outputs, dict) else None
    ranks = run.ranks_counted if run.step.made_up_for_ranks else 1
    if torch.is_tensor(balance) and run.step.watch.use is Use.IN_LOSS and (excess := ranks * run.micro_batches()) > 1:
        say(
            f"the router's balancing loss would weigh {excess} times its coefficient; it no longer does.",
            topic="excess",
        )
        loss = loss - coefficient * (ranks - 1 / run.micro_batches()) * balance.to(loss.device)
    return (loss, outputs) if return_outputs else loss


def router_coefficient(model: Any) -> float:
    """Only the stock models are known to add it as `coefficient * aux_loss`."""
    stock = type(model).forward.__module__.startswith("transformers.models.")
    return float(vars(model).get("router_aux_loss_coef") or 0) if stock else 0.0


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import losses, resumes, training

    def mean_of_micro_batches(model: Any, batch: Any) -> Any:
        parts = batch["input_ids"].split(training.MICRO_BATCH)
        return sum(model(input_ids=part, labels=part).loss for part in parts) / len(parts)

    def balanced() -> Any:
        return resumes.small_mixtral(output_router_logits=True, router_aux_loss_coef=0.5)

    losses.measure(losses.Loss(model=balanced, plain=mean_of_micro_batches), device, folder, updates=2).require()
