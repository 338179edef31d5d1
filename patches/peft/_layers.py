"""The LoRA layers whose merge adds a dense change to one weight."""

from __future__ import annotations

from typing import Any

import torch

from compatshim.patch import Editor

HALF = (torch.bfloat16, torch.float16)


def mergeable_classes(edit: Editor) -> list[str]:
    """Their names in peft.tuners.lora.layer. The convolutions share a base class from peft 0.14."""
    return ["Linear", "Embedding", "_ConvNd" if edit.has("_ConvNd") else "Conv2d"]


def half_weight(layer: Any) -> torch.nn.Parameter | None:
    """The base weight, if it is an ordinary tensor in half precision: not quantized, a DTensor or offloaded."""
    weight: Any = getattr(layer.get_base_layer(), "weight", None)
    return weight if type(weight) is torch.nn.Parameter and weight.dtype in HALF and not weight.is_meta else None
