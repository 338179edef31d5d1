"""A lightly trained adapter on half-precision weights that are sized like a 7B model's."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from compatshim.proof.models import with_lora


class LightlyTrained:
    def __init__(self, layer: nn.Module, device: str, dtype: torch.dtype, step: float, **config: Any) -> None:
        """`step` is the size of lora_B's entries: under Adam, about the sum of the learning rates."""
        torch.manual_seed(0)
        self.weight = layer.weight
        nn.init.normal_(self.weight, std=0.02)
        self.model = with_lora(
            nn.Sequential(layer).to(device, dtype), r=16, lora_alpha=16, target_modules=["0"], **config
        )
        for name, parameter in self.model.named_parameters():
            if "lora_A" in name or "embedding_A" in name:
                nn.init.uniform_(parameter, -1 / 32, 1 / 32)
            elif "lora_B" in name or "embedding_B" in name:
                parameter.data = parameter.data.sign() * step
        self.before = self.weight.detach().clone()
        self.change = self.model.base_model.model[0].get_delta_weight("default").detach().double()

    def kept(self) -> float:
        """How much of the adapter's change is in the weight, as a projection onto that change."""
        got = self.weight.detach().double() - self.before.double()
        return float((got * self.change).sum() / self.change.square().sum())
