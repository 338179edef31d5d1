"""Since 4.46 Trainer passes `num_items_in_batch` to `compute_loss` and `training_step`, which older overrides lack.

They are called without it. Such code returns one micro-batch's mean and relies on a division that Trainer may no longer
make, so it trains only while `transformers.loss_scaling` is there to make it.
"""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed
from ._loss_code import COUNT, takes_count_by_name, takes_count_by_position
from ._loss_run import running

PATCH = Patch(
    summary="Run compute_loss and training_step overrides that predate num_items_in_batch.",
    kind="crash",
    when=("transformers>=4.46", "torch>=2.1"),
    module="transformers.trainer",
    symptom=("unexpected keyword argument 'num_items_in_batch'", "training_step() takes 3 positional arguments"),
    errors=(
        r"compute_loss\(\) got an unexpected keyword argument 'num_items_in_batch'|training_step\(\) takes 3 "
        "positional",
    ),
    remedy="Add num_items_in_batch=None to the override, and divide a summed loss by it.",
    upstream=("huggingface/transformers#36331",),
    needs=("accelerate",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", fit_the_overrides)
    edit.wrap("Trainer.evaluation_loop", fit_the_overrides)


def fit_the_overrides(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        if not takes_count_by_name(trainer.compute_loss):
            stack.enter_context(shadowed(trainer, "compute_loss", fitted_loss(trainer, trainer.compute_loss)))
        if not takes_count_by_position(trainer.training_step):
            stack.enter_context(shadowed(trainer, "training_step", fitted_step(trainer, trainer.training_step)))
        return original(trainer, *args, **kwargs)


def fitted_loss(trainer: Any, compute_loss: Original) -> Original:
    @functools.wraps(compute_loss)
    def without_count(*args: Any, **kwargs: Any) -> Any:
        if COUNT in kwargs:
            took_effect()
        if COUNT in kwargs and trainer.model.training:
            require_scaling(trainer, "compute_loss")
        kwargs.pop(COUNT, None)
        return compute_loss(*args, **kwargs)

    return without_count


def fitted_step(trainer: Any, training_step: Original) -> Original:
    by_name = takes_count_by_name(training_step)

    @functools.wraps(training_step)
    def without_count(model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        took_effect()
        require_scaling(trainer, "training_step")
        return training_step(model, inputs, **({COUNT: num_items_in_batch} if by_name else {}))

    return without_count


def require_scaling(trainer: Any, method: str) -> None:
    if trainer.accelerator not in running:
        raise TypeError(
            f"compatshim: {type(trainer).__name__}.{method} takes no {COUNT}, and its loss would be scaled wrongly "
            "without the patch transformers.loss_scaling. Turn that on again, or update the override."
        )


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import losses

    losses.require_all(losses.OLD_OVERRIDES, device, folder)
