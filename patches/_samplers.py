from __future__ import annotations

from typing import Any


def innermost_sampler(loader: Any) -> Any:
    """What orders the rows, below any batching, sharding and skipping."""
    found = loader
    while True:
        inner = getattr(found, "batch_sampler", None)
        inner = getattr(found, "sampler", None) if inner is None else inner
        if inner is None or inner is found:
            return found
        found = inner
