"""DeepSpeed and transformers call `torch.compiler.is_compiling()`, which has a private name in torch 2.1 and 2.2."""

from __future__ import annotations

import sys
from pathlib import Path

from compatshim.editor import MISSING
from compatshim.patch import Editor, Patch

PATCH = Patch(
    summary="Call torch.compiler.is_compiling() on torch 2.1 and 2.2.",
    kind="crash",
    when=("torch>=2.1,<2.3", "deepspeed==0.15.3 or deepspeed>=0.19.3 or transformers>=4.53"),
    module="torch.compiler",
    symptom="has no attribute 'is_compiling'",
    errors=("'torch.compiler' has no attribute 'is_compiling'",),
    remedy="Upgrade to torch 2.3 or later.",
    upstream=("deepspeedai/DeepSpeed#6656", "deepspeedai/DeepSpeed#6663"),
    needs=("deepspeed", "transformers"),
    ranks=2,
    harness="deepspeed",
)


def apply(edit: Editor) -> None:
    def add_when_asked(module: str, name: str) -> object:
        """It is the very function that the tracer knows, so its first look-up is all that can be noticed."""
        if name != "is_compiling":
            return MISSING
        edit.add(name, sys.modules["torch._utils"].is_compiling)
        return getattr(edit.module, name)

    edit.fall_back(add_when_asked)


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import models, oracle
    from compatshim.proof.setups import engine_for, own_share

    models.causal_loss(models.llama().to(device), models.tokens(2).to(device)).backward()
    rows, engine = models.features(4), engine_for(models.mlp(), 3)
    engine.backward(models.square_loss(engine, own_share(rows, device)))
    engine.step()
    oracle.plain_loop(models.mlp(), [rows], models.square_loss).assert_matched_by(engine)
    if not PATCH.in_range:
        return

    def mark(value: torch.Tensor) -> torch.Tensor:
        return value + (1 if torch.compiler.is_compiling() else 0)

    assert [mark(torch.zeros(())).item(), torch.compile(mark, backend="eager")(torch.zeros(())).item()] == [0, 1]
