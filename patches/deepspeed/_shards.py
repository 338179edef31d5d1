"""Finds out whether a ZeRO checkpoint was written by another number of ranks."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compatshim.patch import Original


@dataclass(frozen=True)
class Mismatch:
    folder: Path  # of the tag
    saved: int
    running: int


def bound(load_checkpoint: Original, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    call = inspect.signature(load_checkpoint).bind(*args, **kwargs)
    call.apply_defaults()
    return call


def mismatch(engine: Any, arguments: dict[str, Any]) -> Mismatch | None:
    """Only the names of the files are read, and they are all there unless each node keeps its own."""
    wants_optimizer = arguments["load_optimizer_states"] and not arguments["load_module_only"]
    if not (wants_optimizer and engine.zero_optimization()):
        return None
    if engine.load_universal_checkpoint() or engine.use_node_local_storage():
        return None
    root, tag = Path(arguments["load_dir"]), arguments["tag"]
    if tag is None and not (root / "latest").is_file():
        return None
    folder = root / str((root / "latest").read_text().strip() if tag is None else tag)
    names = (re.search(r"zero_pp_rank_(\d+)_", path.name) for path in folder.glob("*_optim_states.pt"))
    saved = 1 + max((int(name[1]) for name in names if name), default=-1)
    running = getattr(engine, "seq_dp_world_size", engine.dp_world_size)
    return Mismatch(folder, saved, running) if saved not in (0, running) else None
