"""Shows Trainer's count of labels other batches than the model gets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from compatshim.patch import Editor, Original

IGNORED = -100


def before_counting(edit: Editor, see: Callable[[Any, Any], Any]) -> None:
    """`see(trainer, batch)` gives the batch to count. It is called only where a causal loss is counted unshifted."""

    def shown(trainer: Any, batch: Any) -> Any:
        labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
        return see(trainer, batch) if torch.is_tensor(labels) and labels.dim() > 1 else batch

    def count_given(original: Original, trainer: Any, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        if _overcounts(trainer):
            batch_samples = [shown(trainer, batch) for batch in batch_samples]
        return original(trainer, batch_samples, *args, **kwargs)

    def count_fetched(
        original: Original, trainer: Any, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not _overcounts(trainer):
            return original(trainer, epoch_iterator, *args, **kwargs)
        fetched = []

        def fetch() -> Iterator[Any]:
            for batch in epoch_iterator:
                fetched.append(batch)
                yield shown(trainer, batch)

        return fetched, original(trainer, fetch(), *args, **kwargs)[1]

    if edit.has("Trainer._get_num_items_in_batch"):
        edit.wrap("Trainer._get_num_items_in_batch", count_given)
    else:
        edit.wrap("Trainer.get_batch_samples", count_fetched)


def _overcounts(trainer: Any) -> bool:
    if getattr(trainer, "_loss_shifts_labels", False) or not (
        trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
    ):
        return False
    model = next((module for module in trainer.model.modules() if hasattr(type(module), "loss_function")), None)
    if model is None or getattr(model.config, "is_encoder_decoder", False):
        return False
    return any(
        cls.__name__.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration")) for cls in type(model).__mro__
    )
