"""DeepSpeed's three batch sizes: train_batch_size = micro batch x accumulation x ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

TOTAL, MICRO, ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def number(config: dict[str, Any], key: str) -> int | None:
    """None for a size that is absent or "auto"."""
    value = config.get(key)
    if value is None or value == "auto":
        return None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or value < 1 or value % 1:
        raise ValueError(
            f'compatshim: the DeepSpeed config has {key}={value!r}; use a positive whole number or "auto".'
        )
    return int(value)


def remaining_factor(total: int, factor: int, ranks: int) -> int:
    """The micro batch for a given accumulation, or the accumulation for a given micro batch."""
    if total % (factor * ranks):
        raise ValueError(
            f"compatshim: the DeepSpeed config has {TOTAL}={total}, which {ranks} ranks can't reach with whole "
            f"numbers for {MICRO} and {ACCUMULATION} when one of them is {factor}."
        )
    return total // (factor * ranks)


def loader_sizes(objects: Iterable[Any]) -> list[int]:
    """The batch size of each DataLoader that states one, itself or through its batch sampler."""
    from torch.utils.data import DataLoader

    loaders = [item for item in objects if isinstance(item, DataLoader)]
    sizes = (loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) for loader in loaders)
    return [size for size in sizes if size]
