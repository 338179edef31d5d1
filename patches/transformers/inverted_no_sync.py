"""transformers 4.46.2 turns gradient averaging off for the last micro-batch of each accumulation, not for the others.

That micro-batch's gradient stays on its rank, and the ranks' weights drift apart.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed

PATCH = Patch(
    summary="Average the last micro-batch's gradient across ranks.",
    kind="silent",
    when=("transformers==4.46.2",),
    module="transformers.trainer",
    symptom="times a plain loop's",
    remedy="Upgrade to transformers 4.46.3 or later.",
    upstream=("huggingface/transformers#34645",),
    cost="Gradients are averaged after every micro-batch.",
    needs=("accelerate",),
    ranks=2,
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", always_sync)


def always_sync(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.args.world_size > 1:
        say("this release leaves the last micro-batch's gradient on its rank; every one is now averaged.")
    with shadowed(trainer.accelerator, "no_sync", lambda model: contextlib.nullcontext()):
        return original(trainer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import losses

    losses.measure(losses.LOSSES["causal loss"], device, folder, updates=2).require()
