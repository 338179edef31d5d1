"""`trainer_state.json` is written with `json`, so a tensor or a NumPy number in the logs ends the run at a save.

DeepSpeed's gradient norm is one on 4.38, and a metric or a value given to `log` can be one on any release.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Save tensors and NumPy values in Trainer's logs as numbers and lists.",
    kind="crash",
    when=("transformers>=4.30",),
    module="transformers.trainer_callback",
    symptom=("is not JSON serializable", "support the deepcopy protocol"),
    errors=("trainer_callback.py >> is not JSON serializable|support the deepcopy protocol",),
    remedy="Log float(value), or value.tolist().",
    upstream=("huggingface/transformers#29157", "huggingface/transformers#29568"),
    needs=("torch",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("TrainerState.save_to_json", save_plain_values)


def save_plain_values(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    live = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    try:
        vars(state).update(plain(live))
        return original(state, *args, **kwargs)
    finally:
        vars(state).update(live)


def plain(value: Any) -> Any:
    """Anything else is left for `json` to refuse: as a string, it would come back as something that it wasn't."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if not isinstance(value, (dict, list, tuple)):
        took_effect()
    if isinstance(value, Mapping):
        return {plain(key) if hasattr(key, "item") else key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset, range)):
        return [plain(item) for item in value]
    if isinstance(value, (numbers.Real, decimal.Decimal)) and not isinstance(value, numbers.Integral):
        return float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def reproduce(device: str, folder: Path) -> None:
    import numpy
    import torch
    from transformers import TrainerState

    norm = torch.tensor(1.25, device=device, requires_grad=True) * 2
    logs = {"norm": norm, "f1": numpy.float32(0.5), "counts": {numpy.int64(3): numpy.arange(2)}, "all": [numpy.True_]}
    state = TrainerState(log_history=[logs], best_metric=torch.tensor(0.75, dtype=torch.bfloat16))
    state.save_to_json(str(folder / "trainer_state.json"))
    loaded = TrainerState.load_from_json(str(folder / "trainer_state.json"))
    assert loaded.log_history == [{"norm": 2.5, "f1": 0.5, "counts": {"3": [0, 1]}, "all": [True]}], loaded.log_history
    assert loaded.best_metric == 0.75 and state.log_history[0] is logs and logs["norm"] is norm
