"""accelerate 0.32 and 0.33 expect a step count in the RNG file, which earlier releases didn't save.

They give up on the generators, and then raise KeyError.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed

PATCH = Patch(
    summary="Load a state that was saved before accelerate 0.32.",
    kind="crash",
    when=("accelerate>=0.32,<0.34",),
    module="accelerate.checkpointing",
    symptom="KeyError: 'step'",
    errors=("accelerate/ >> KeyError: 'step'",),
    remedy="Upgrade to accelerate 1.1 or later.",
    upstream=("huggingface/accelerate#3067",),
    needs=("transformers",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("load_accelerator_state", start_a_new_accumulation)


def start_a_new_accumulation(original: Original, *args: Any, **kwargs: Any) -> Any:
    load = torch.load

    def with_a_step(path: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = load(path, *args, **kwargs)
        if Path(path).name.startswith("random_states_") and "step" not in loaded:
            took_effect()
        return {"step": 0, **loaded} if Path(path).name.startswith("random_states_") else loaded

    with shadowed(torch, "load", with_a_step):
        return original(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from accelerate import checkpointing

    from compatshim.proof import resumes

    load = getattr(checkpointing, "load", torch.load)  # a newer torch needs accelerate's allow-list

    def drop_the_step(saved: Path) -> None:
        states = load(saved / "random_states_0.pkl")
        states.pop("step", None)
        torch.save(states, saved / "random_states_0.pkl")

    resumes.accelerate_resume(device, folder, drop_the_step).require()
