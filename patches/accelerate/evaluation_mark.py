"""Preparing a model for evaluation adds no DDP or FSDP, but marks it as prepared, and training then skips it.

So `trainer.evaluate()` followed by `trainer.train()` trains each rank by itself.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from compatshim.patch import Editor, Original, Patch, announcer

from .. import _fsdp

PATCH = Patch(
    summary="Train with DDP after evaluate() has run first.",
    kind="silent",
    when=("accelerate>=1.14",),
    module="accelerate.accelerator",
    symptom="it trains without DistributedDataParallel",
    remedy="Use eval_on_start=True instead of calling evaluate() first.",
    needs=("transformers", "peft"),
    ranks=2,
)

say = announcer(__name__)
PREPARED, EVALUATION_ONLY = "_is_accelerate_prepared", "_is_prepared_for_evaluation_only"


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator.prepare_model", prepare_again_for_training)


def prepare_again_for_training(
    original: Original, accelerator: Any, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
) -> Any:
    marks = vars(_fsdp.uncompiled(model))
    if evaluation_mode and not marks.get(PREPARED) and accelerator.num_processes > 1:
        marks[EVALUATION_ONLY] = True
    elif not evaluation_mode and marks.pop(EVALUATION_ONLY, False) and marks.pop(PREPARED, False):
        say("the model was prepared for evaluation only; it is prepared again, so that the ranks train together.")
        accelerator._models[:] = [listed for listed in accelerator._models if listed is not model]
    return original(accelerator, model, device_placement, evaluation_mode)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import reentry
    from compatshim.proof.oracle import each
    from compatshim.proof.setups import Setup

    for setup in each(Setup("ddp"), Setup("ddp", lora=True), Setup("ddp", bf16=True)):
        reentry.check(setup, "evaluate first", device, folder)
