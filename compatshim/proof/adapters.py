"""LoRA adapters to save, load and merge."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn

from compatshim.proof import models, oracle
from compatshim.proof.setups import engine_for, own_share

WITH_HEAD: dict[str, Any] = {"modules_to_save": ["lm_head"]}


def trained_under_zero(stage: int, device: str, **config: Any) -> tuple[Any, Any, Any]:
    """A model after one step under DeepSpeed, its twin after the same step in a plain loop, and the engine."""
    model, twin = (models.with_lora(models.llama()) for _ in range(2))
    oracle.plain_loop(twin, [models.tokens(4)], models.causal_loss)
    engine = engine_for(model, stage, **config)
    step(engine, device)
    return model, twin, engine


def step(engine: Any, device: str) -> None:
    engine.backward(models.causal_loss(engine, own_share(models.tokens(4), device)))
    engine.step()


def logits(model: nn.Module) -> torch.Tensor:
    with torch.no_grad():
        return model(input_ids=models.tokens(2).to(next(model.parameters()).device))[0].cpu()


def assert_holds(folder: Path, wanted: torch.Tensor, base: nn.Module | None = None) -> None:
    """The adapter in `folder` must give the logits of the model that was saved."""
    try:
        got = logits(PeftModel.from_pretrained(models.llama() if base is None else base, str(folder)))
    except (RuntimeError, KeyError, ValueError) as error:
        raise AssertionError("the file is not the adapter that was trained") from error
    assert torch.allclose(got, wanted, atol=1e-4), "the file is not the adapter that was trained"
