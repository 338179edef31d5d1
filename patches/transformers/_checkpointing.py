"""How a model recomputes its activations."""

from __future__ import annotations

import functools
import sys
from typing import Any


def recomputers(model: Any) -> list[Any]:
    """The modules that hold the function to checkpoint with. Before 4.35 each model calls torch's directly."""
    held = (module for module in model.modules() if getattr(module, "gradient_checkpointing", False))
    return [
        module for module in held if isinstance(vars(module).get("_gradient_checkpointing_func"), functools.partial)
    ]


def is_reentrant(model: Any) -> bool:
    if not any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        return False
    return all(m._gradient_checkpointing_func.keywords.get("use_reentrant") is not False for m in recomputers(model))


def leave_reentrant_mode(model: Any) -> bool:
    """Whether it could. ZeRO-3 frees frozen weights early, which the other mode takes for a changed computation."""
    integration = sys.modules.get("transformers.integrations.deepspeed")
    if integration is not None and integration.is_deepspeed_zero3_enabled():
        return False
    modules = recomputers(model)
    for module in modules:
        module._gradient_checkpointing_func = functools.partial(
            module._gradient_checkpointing_func, use_reentrant=False
        )
    return bool(modules)


def mode_was_chosen(options: Any) -> bool:
    return "use_reentrant" in (options or {})
