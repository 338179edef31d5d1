"""Finds tied weights by identity. `_tied_weights_keys` may be absent, stale, a suffix or a pattern."""

from __future__ import annotations

from collections import defaultdict

from torch import nn

Slot = tuple[nn.Module, str]


def tied_slots(model: nn.Module) -> list[list[Slot]]:
    """For each parameter that is held in several places, those places."""
    slots: dict[int, list[Slot]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                slots[id(parameter)].append((module, name))
    return [places for places in slots.values() if len(places) > 1]
