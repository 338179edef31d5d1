"""Trainer's count of a causal model's labels includes each row's first, which is never predicted.

That matters only for short rows, so this names `transformers.shifted_label_count` from an error of 1%.
"""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Patch, announcer

from ._label_count import IGNORED, before_counting

PATCH = Patch(
    summary="Say when unshifted labels make a causal loss too small.",
    kind="guard",
    when=("transformers>=4.46.2", "torch"),
    module="transformers.trainer",
    symptom="the user was not told",
    remedy="Set each row's first label to -100, or COMPATSHIM_ENABLE=transformers.shifted_label_count.",
    upstream=("huggingface/transformers#46204",),
    needs=("accelerate",),
)

WORTH_TELLING = 0.01

say = announcer(__name__)
looked_at: weakref.WeakSet[Any] = weakref.WeakSet()


def apply(edit: Editor) -> None:
    before_counting(edit, look_once)


def look_once(trainer: Any, batch: Any) -> Any:
    if trainer not in looked_at:
        looked_at.add(trainer)
        counted = batch["labels"].ne(IGNORED)
        share = float(counted[..., :1].sum() / counted.sum())
        if share >= WORTH_TELLING:
            say(
                f"Trainer counts each row's first label, which is never predicted, so a loss that is divided by that "
                f"count is {share:.1%} too small. COMPATSHIM_ENABLE=transformers.shifted_label_count corrects it.",
                topic="share",
                advice=True,
            )
    return batch


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import losses, oracle

    if not PATCH.in_range:
        losses.measure(losses.UNMASKED["Llama"], device, folder).require()
        return
    with oracle.told("12.5% too small", "transformers.shifted_label_count"):
        losses.measure(losses.UNMASKED["GPT-2"], device, folder)
        losses.measure(losses.UNMASKED["Llama"], device, folder)
