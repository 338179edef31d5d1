"""FSDP2's prepare points the optimizer at the sharded parameters by their addresses.

On the meta device every address is 0, and so is that of a parameter that a failed attempt has sharded already. The
optimizer then holds one parameter many times over, and the rest never train.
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
    needs=("accelerate>=1.7", "torch>=2.6", "transformers"),
    ranks=2,
    harness="fsdp",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator.prepare", follow_parameters_by_place)


def follow_parameters_by_place(original: Original, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    model = next((item for item in objects if isinstance(item, torch.nn.Module)), None)
    if model is None or not accelerator.is_fsdp2:
        return original(accelerator, *objects, **kwargs)
    place_of = {
        id(parameter): (module, name)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None and (parameter.is_meta or hasattr(parameter, "to_local"))
    }
    places = [[place_of.get(id(parameter)) for parameter in group["params"]] for group in parameter_groups(objects)]
    prepared = original(accelerator, *objects, **kwargs)
    modules = set(model.modules())  # fp8 replaces some
    for group, wanted in zip(parameter_groups(objects), places):
        for index, place in enumerate(wanted):
            if place and place[0] in modules and group["params"][index] is not getattr(*place):
                say("the optimizer had lost track of parameters without an address; it now holds them all.")
                group["params"][index] = getattr(*place)
    return prepared


def parameter_groups(objects: tuple[Any, ...]) -> list[dict[str, Any]]:
    return [group for item in objects if isinstance(item, torch.optim.Optimizer) for group in item.param_groups]


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import ties

    ties.check("fsdp2", ties.untied, (1,), device)
