"""accelerate's optimizer wrapper has `train()` and `eval()`, and forwards them to optimizers that have neither.

Trainer calls them whenever they are there. Schedule-free optimizers, which need the calls, still get them.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Call an optimizer's train() and eval() only if it has them.",
    kind="crash",
    when=("accelerate>=0.30,<0.34", "transformers>=4.45"),
    module="accelerate.optimizer",
    symptom="object has no attribute 'train'",
    errors=("accelerate/optimizer.py >> has no attribute '(train|eval)'", "'AdamW' object has no attribute 'train'"),
    remedy="Upgrade to accelerate 0.34 or later.",
    upstream=("huggingface/transformers#33620",),
    needs=("peft",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    for mode in ("train", "eval"):
        edit.wrap(f"AcceleratedOptimizer.{mode}", forward_if_there)


def forward_if_there(original: Original, wrapper: Any) -> Any:
    if callable(getattr(wrapper.optimizer, original.__name__, None)):
        return original(wrapper)
    took_effect()
    return None


def reproduce(device: str, folder: Path) -> None:
    import torch
    from accelerate import Accelerator

    from compatshim.proof import models, workloads

    workloads.check("trainer", device, folder)

    modes = []

    class ScheduleFree(torch.optim.SGD):
        def train(self) -> None:
            modes.append("train")

        def eval(self) -> None:
            modes.append("eval")

    optimizer = Accelerator(cpu=device == "cpu").prepare(ScheduleFree(models.mlp().parameters(), lr=0.1))
    if not hasattr(optimizer, "train"):  # before 0.30
        return
    optimizer.train()
    optimizer.eval()
    assert modes == ["train", "eval"], f"an optimizer that has modes got {modes}"
