"""Trainer divides a causal loss by a count that includes each row's first label, which is never predicted.

The loss and its gradient are too small by one part in the length of a row, unless that label is masked. 5.10 corrects
it for the models whose class name says that they are causal, which leaves out GPT-2.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Patch, announcer

from ._label_count import IGNORED, before_counting

PATCH = Patch(
    summary="Count only the labels that a causal model predicts.",
    kind="opt-in",
    when=("transformers>=4.46.2", "torch"),
    module="transformers.trainer",
    symptom="times a plain loop's",
    remedy="Set each row's first label to -100.",
    upstream=("huggingface/transformers#46204",),
    cost="Losses rise slightly, so they no longer compare with those of earlier runs.",
    needs=("accelerate",),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    before_counting(edit, without_first_labels)


def without_first_labels(trainer: Any, batch: Any) -> Any:
    say("the loss is divided by the labels that are predicted, without each row's first.")
    labels = batch["labels"].clone()
    labels[..., :1] = IGNORED
    return {**batch, "labels": labels}


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import losses

    losses.require_all(losses.UNMASKED, device, folder)
