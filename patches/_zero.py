"""Whole parameters under ZeRO-3, where each rank holds a slice and the parameter itself is empty."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from . import _ranks

# Rank 0 is often late, having other things to write; the rest have no reason to be.
PATIENCE_FOR_RANK_0 = 20


def is_partitioned(parameter: object) -> bool:
    return hasattr(parameter, "ds_id")


def is_absent(parameter: torch.Tensor) -> bool:
    """DeepSpeed keeps some parameters whole between steps, and the caller may have gathered the others."""
    return is_partitioned(parameter) and parameter.ds_status.name == "NOT_AVAILABLE"


@contextlib.contextmanager
def whole(parameters: Iterable[torch.Tensor], action: str, *, changing: bool = False) -> Iterator[None]:
    """Gather what is absent. That takes every rank, so a rank that is alone gets an error instead of a hang."""
    partitioned = list({id(p): p for p in parameters if is_partitioned(p)}.values())
    absent = [p for p in partitioned if is_absent(p)]
    resident = [p for p in partitioned if not is_absent(p) and (p.ds_persist or p.ds_active_sub_modules)]
    if absent:
        import deepspeed

        _require_every_rank(action)
        with deepspeed.zero.GatheredParameters(absent, modifier_rank=0 if changing else None):
            yield
    else:
        yield
    if changing:
        for parameter in resident:
            _copy_into_own_slice(parameter)


def _require_every_rank(action: str) -> None:
    if _ranks.meet(action, patience=PATIENCE_FOR_RANK_0 if _ranks.rank() else 1) is None:
        raise RuntimeError(
            f"compatshim: rank {_ranks.rank()} tried to {action} without the other ranks, but under ZeRO-3 each rank "
            "holds only a slice of the weights. Make this call on every rank (save_pretrained takes "
            "is_main_process=...). If the others were only slow, raise COMPATSHIM_RANK_WAIT."
        )


def _copy_into_own_slice(parameter: torch.Tensor) -> None:
    """The slices are what lasts: DeepSpeed rebuilds even a resident parameter from them."""
    size = parameter.ds_tensor.ds_numel
    start = size * torch.distributed.get_rank(parameter.ds_process_group)
    values = parameter.data.flatten()[start : start + size]
    parameter.ds_tensor.data[: len(values)].copy_(values)
