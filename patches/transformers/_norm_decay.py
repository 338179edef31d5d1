"""Which parameters older Trainers decayed, and a way to go on decaying those that today's Trainer spares."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ._norm_layers import LISTED_IN_2023, LISTED_LATER

# The layer types and names that were spared: until 4.33, until 4.48, and until 4.52.
RULES = {
    "transformers<4.34": (LISTED_IN_2023, "bias"),
    "transformers<4.49": (f"{LISTED_IN_2023}|{LISTED_LATER}", "bias"),
    "transformers<4.53": (f"{LISTED_IN_2023}|{LISTED_LATER}", "bias|layernorm|rmsnorm"),
}
_decaying: weakref.WeakSet[Any] = weakref.WeakSet()


def old_groups(model: Any, rule: str) -> tuple[list[Any], list[Any]]:
    """The trained parameters that were decayed, and the others, in the optimizer's order."""
    types, names = RULES[rule]
    norms = (m for m in model.modules() if isinstance(m, torch.nn.LayerNorm) or re.fullmatch(types, type(m).__name__))
    spared = {id(parameter) for norm in norms for parameter in norm.parameters()}
    spared |= {id(parameter) for name, parameter in model.named_parameters() if re.search(names, name.lower())}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [p for p in trained if id(p) not in spared], [p for p in trained if id(p) in spared]


def keep_decaying(optimizer: Any, decayed: Sequence[Any]) -> bool:
    """Whether it was needed and could be done. The groups stay as they are, so checkpoints load without compatshim."""
    optimizer, wanted = getattr(optimizer, "optimizer", optimizer), set(map(id, decayed))
    if not isinstance(optimizer, torch.optim.AdamW) or len(optimizer.param_groups) != 2 or optimizer in _decaying:
        return optimizer in _decaying
    spared = [parameter for parameter in optimizer.param_groups[1]["params"] if id(parameter) in wanted]

    def decay(optimizer: Any, args: Any, kwargs: Any) -> None:
        with_decay, without = optimizer.param_groups
        with torch.no_grad():
            for parameter in spared:
                if parameter.grad is not None:
                    parameter.mul_(1 - without["lr"] * with_decay["weight_decay"])

    if spared and optimizer.param_groups[0]["weight_decay"]:
        optimizer.register_step_pre_hook(decay)
        _decaying.add(optimizer)
    return optimizer in _decaying
