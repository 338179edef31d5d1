"""peft 0.19.0 looks up every float8 type of the newest torch when it builds an adapter.

It only wants to know which weights to upcast, and no weight can have a type that torch lacks.
"""

from __future__ import annotations

import sys
from pathlib import Path

from compatshim.patch import Editor, Patch, marker

from .._noticed import noticed

PATCH = Patch(
    summary="Build an adapter with peft 0.19.0 before torch 2.7.",
    kind="crash",
    when=("peft==0.19.0", "torch<2.7"),
    module="peft.tuners.tuners_utils",
    symptom="has no attribute 'float8_",
    errors=("peft/ >> module 'torch' has no attribute 'float8_",),
    remedy="Upgrade to peft 0.19.1 or later.",
    upstream=("huggingface/peft#3161",),
    needs=("transformers",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    present = (name for name in edit.module.UPCAST_DTYPES if hasattr(sys.modules["torch"], name))
    edit.replace("UPCAST_DTYPES", noticed(present, took_effect))


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import models

    model = models.with_lora(models.llama().to(device, torch.bfloat16))
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}, "the adapter was not upcast"
