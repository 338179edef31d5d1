"""To save an adapter under ZeRO-3, transformers 5 asks for the weights without the frozen ones.

Older releases of DeepSpeed don't know that keyword. They gather every weight, and the frozen ones are then left out.
"""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, NotNeeded, Original, Patch, marker

PATCH = Patch(
    summary="Save an adapter under ZeRO-3 with transformers 5 and a DeepSpeed older than 0.13.2.",
    kind="crash",
    when=("deepspeed<0.13.2", "transformers>=5"),
    module="deepspeed.runtime.engine",
    symptom="unexpected keyword argument 'exclude_frozen_parameters'",
    errors=("unexpected keyword argument 'exclude_frozen_parameters'",),
    remedy="Upgrade to DeepSpeed 0.13.2 or later.",
    cost="Rank 0 holds the whole model in CPU memory while it saves.",
    needs=("accelerate", "peft"),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    gather = edit.module.DeepSpeedEngine._zero3_consolidated_16bit_state_dict
    if "exclude_frozen_parameters" in inspect.signature(gather).parameters:
        raise NotNeeded("this DeepSpeed has the keyword")
    edit.wrap("DeepSpeedEngine._zero3_consolidated_16bit_state_dict", leave_out_the_frozen)


def leave_out_the_frozen(original: Original, engine: Any, exclude_frozen_parameters: bool = False) -> Any:
    if exclude_frozen_parameters:
        took_effect()
    state = original(engine)  # None on every rank but the first
    if state is not None and exclude_frozen_parameters:
        for name, parameter in engine.module.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                state.pop(name, None)
    return state


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    first, *_, trained, loaded = workloads.run("zero3", device, folder)
    assert loaded < first - 0.1 and workloads.same([loaded], [trained]), "the saved adapter is not the trained one"
