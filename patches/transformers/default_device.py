"""`from_pretrained` in early transformers 4.52 calls `torch.get_default_device()`, which torch has only from 2.3."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Patch

from .._lending import Loans

PATCH = Patch(
    summary="Load a model with transformers 4.52 on torch 2.1 and 2.2.",
    kind="crash",
    when=("transformers>=4.52,<4.52.4", "torch<2.3"),
    module="torch",
    symptom="has no attribute 'get_default_device'",
    errors=("module 'torch' has no attribute 'get_default_device'",),
    remedy="Upgrade to transformers 4.52.4 or torch 2.3.",
    upstream=("huggingface/transformers#38329",),
    needs=("accelerate",),
)


def get_default_device() -> Any:
    return sys.modules["torch"].empty(0).device


LOANS = Loans(("transformers",), {"torch.get_default_device": lambda: get_default_device})


def apply(edit: Editor) -> None:
    LOANS.offer(edit)


def reproduce(device: str, folder: Path) -> None:
    from transformers import LlamaForCausalLM

    from compatshim.proof import models, oracle

    saved = models.llama()
    saved.save_pretrained(folder)
    assert oracle.distance(oracle.weights(LlamaForCausalLM.from_pretrained(folder)), oracle.weights(saved)) == 0
