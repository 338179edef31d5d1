"""FSDP2's prepare points the optimizer at the sharded parameters by their addresses, and on meta every address is 0.

On a rank that starts on meta, the optimizer then holds one parameter many times over, and the rest never train.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Train every parameter under FSDP2 on ranks that start on the meta device.",
    kind="silent",
    when=("accelerate>=1.6,<1.16", "torch>=2.6"),
    module="accelerate.accelerator",
    symptom="the weights differ",
    remedy="Upgrade to accelerate 1.16 or later.",
    needs=("transformers",),
    ranks=2,
    harness="fsdp",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator.prepare", follow_parameters_by_place)


def follow_parameters_by_place(original: Original, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    models = [item for item in objects if isinstance(item, torch.nn.Module)] if accelerator.is_fsdp2 else []
    if not any(parameter.is_meta for model in models for parameter in model.parameters()):
        return original(accelerator, *objects, **kwargs)
    place_of = {id(p): (module, name) for module in models[0].modules() for name, p in module._parameters.items()}
    groups = [group for item in objects if isinstance(item, torch.optim.Optimizer) for group in item.param_groups]
    places = [[place_of.get(id(parameter)) for parameter in group["params"]] for group in groups]
    prepared = original(accelerator, *objects, **kwargs)
    groups = [group for item in objects if isinstance(item, torch.optim.Optimizer) for group in item.param_groups]
    for group, wanted in zip(groups, places):
        right = [getattr(*place) if place else found for place, found in zip(wanted, group["params"])]
        if any(ours is not theirs for ours, theirs in zip(right, group["params"])):
            say("the optimizer had lost track of parameters that started on the meta device; it now holds them all.")
            group["params"] = right
    return prepared


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import ties

    ties.check("fsdp2", ties.untied, (1,), device)
