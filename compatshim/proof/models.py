"""Tiny models and data. They are seeded, so every rank builds the same."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

VOCABULARY = 32


def llama(**config: Any) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    settings = {"num_attention_heads": 2, "use_cache": False, "tie_word_embeddings": False, "initializer_range": 0.2}
    return LlamaForCausalLM(LlamaConfig(**{**sizes, **settings, **config}))


def with_lora(model: nn.Module, seed: int = 1, **config: Any) -> nn.Module:
    """Both factors are random, as after training, so the adapter has an effect and every gradient is non-zero."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    settings = {"r": 2, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(**{**settings, **config}))


def tokens(rows: int) -> torch.Tensor:
    return torch.randint(0, VOCABULARY, (rows, 8), generator=torch.Generator().manual_seed(0))


def labels_for(rows: torch.Tensor) -> torch.Tensor:
    """The first label is masked, because some Trainers count it although it is never predicted."""
    labels = rows.clone()
    labels[..., 0] = -100
    return labels


def dataset(rows: int) -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": row, "labels": labels_for(row)} for row in tokens(rows)]


def causal_loss(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=rows)[0].float()
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), rows[:, 1:].flatten())


def mlp() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def features(*shape: int) -> torch.Tensor:
    """Inputs for `mlp`."""
    return torch.randn(*shape, 4, generator=torch.Generator().manual_seed(0))


def square_loss(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return model(rows).float().square().mean()


def run_out_of_memory(device: str) -> None:
    """Raise the allocator's own error."""
    torch.empty(1 << 50, dtype=torch.uint8, device=device)
