"""With `torch_compile`, evaluate() leaves a compiled model behind, which train() takes for a distributed one.

Training then runs without DDP or FSDP, and the ranks drift apart.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

from .. import _fsdp

PATCH = Patch(
    summary="Train on all ranks together after a compiled Trainer has evaluated.",
    kind="silent",
    when=("transformers>=4.30", "accelerate", "torch>=2.0"),
    module="transformers.trainer",
    symptom="it trains without DistributedDataParallel",
    remedy="Use eval_on_start=True instead of calling evaluate() first.",
    needs=("torch>=2.4", "accelerate>=1.0"),
    ranks=2,
    harness="fsdp",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", drop_the_evaluation_wrapper)


def drop_the_evaluation_wrapper(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.args.world_size > 1 and not trainer.is_deepspeed_enabled and trainer.model is not trainer.model_wrapped:
        bare = _fsdp.uncompiled(trainer.model_wrapped)
        distributed = isinstance(bare, torch.nn.parallel.DistributedDataParallel) or _fsdp.root_of(trainer.model)
        if bare is _fsdp.uncompiled(trainer.model) and not distributed:
            say("evaluate() compiled the model for itself; it is prepared again, so that the ranks train together.")
            trainer.model = trainer.model_wrapped = bare
    return original(trainer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import reentry
    from compatshim.proof.oracle import each
    from compatshim.proof.setups import Setup

    torch._dynamo.config.disable = True  # the fault is in the wrapper, so nothing needs to be traced
    for setup in each(Setup("ddp"), Setup("fsdp1")):
        reentry.check(setup, "evaluate first", device, folder, torch_compile_backend="eager")
