"""An adapter's layers and names, on any release of peft."""

from __future__ import annotations

from typing import Any

import torch

from compatshim.patch import Editor

HALF = (torch.bfloat16, torch.float16)


def mergeable_classes(edit: Editor) -> list[str]:
    """The layers of peft.tuners.lora whose merge adds a dense change. The convolutions share a base class from 0.14."""
    return ["Linear", "Embedding", "layer._ConvNd" if edit.has("layer._ConvNd") else "Conv2d"]


def base_of(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer  # before 0.7, it is its own


def active_adapters(model: Any) -> list[str]:
    active = getattr(model, "active_adapter", [])
    return [active] if isinstance(active, str) else active if isinstance(active, list) else []


def half_weight(layer: Any) -> torch.nn.Parameter | None:
    """The base weight, if it is an ordinary tensor in half precision: not quantized, a DTensor or offloaded."""
    weight: Any = getattr(base_of(layer), "weight", None)
    return weight if type(weight) is torch.nn.Parameter and weight.dtype in HALF and not weight.is_meta else None
