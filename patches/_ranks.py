"""Asks whether the other ranks have come to the same place, without a collective, which would hang if they haven't."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator

import torch

from compatshim.settings import rank_wait

_visits: dict[str, Iterator[int]] = defaultdict(itertools.count)


def world_size() -> int:
    distributed = torch.distributed
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return int(torch.distributed.get_rank()) if world_size() > 1 else 0


def meet(place: str, note: str = "", patience: float = 1) -> list[str] | None:
    """Every rank's note, or None if one stays away for `patience` times COMPATSHIM_RANK_WAIT."""
    if world_size() == 1:
        return [note]
    store = torch.distributed.distributed_c10d._get_default_store()
    key = f"compatshim/{place}/{next(_visits[place])}"
    store.set(f"{key}/{rank()}", note)
    arrived, deadline, pause = store.add(key, 1), time.monotonic() + patience * rank_wait(), 0.001
    while arrived < world_size():
        if time.monotonic() > deadline:
            return None
        time.sleep(pause)
        arrived, pause = store.add(key, 0), min(2 * pause, 0.1)
    return [store.get(f"{key}/{other}").decode() for other in range(world_size())] if note else [""] * world_size()
