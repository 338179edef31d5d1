"""On several CPU ranks, Trainer maps the saved optimizer to its device, `cpu:0`, which `torch.load` doesn't know."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed

PATCH = Patch(
    summary="Resume the optimizer on several CPU ranks.",
    kind="crash",
    when=("transformers>=4.30,<5.18", "accelerate>=0.29"),
    module="transformers.trainer",
    symptom=("tagged with cpu:0", "HPU device module is not loaded"),
    errors=("tagged with cpu:0",),
    remedy="Upgrade to transformers 5.18 or later.",
    ranks=2,
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._load_optimizer_and_scheduler", map_to_plain_cpu)


def map_to_plain_cpu(original: Original, *args: Any, **kwargs: Any) -> Any:
    load = torch.load

    def without_index(*args: Any, **options: Any) -> Any:
        if getattr(options.get("map_location"), "type", None) == "cpu":
            if options["map_location"].index is not None:
                took_effect()
            options["map_location"] = "cpu"
        return load(*args, **options)

    with shadowed(torch, "load", without_index):
        return original(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import resumes

    resumes.trainer_resume(device, folder).require()
