"""`set_rng_state_all` gives state i to GPU i without looking at the device count.

Until CUDA starts the call is only queued, and then every later use of CUDA raises. So the states are cut before
the call; catching the error would be too late. torch.xpu has the same loop.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Resume RNG states that were saved on more GPUs.",
    kind="crash",
    when=("torch>=1.13",),
    module="torch.cuda.random",
    also=("torch.xpu.random",),
    symptom="tuple index out of range",
    errors=("torch/cuda/random.py|set_rng_state|default_generators >> tuple index out of range",),
    remedy="Pass only the first torch.cuda.device_count() states.",
    upstream=("NVlabs/Sana#92",),
    harness="cuda_driver",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    guard_backend(edit)
    edit.also("torch.xpu.random", guard_backend)


def guard_backend(edit: Editor) -> None:
    backend = edit.module.__name__.rpartition(".")[0]

    def device_count() -> int:
        return int(sys.modules[backend].device_count())

    def restore_those_present(original: Original, new_states: Iterable[Any]) -> Any:
        if hasattr(new_states, "dim") and new_states.dim() == 1:  # one state, not a list of them
            return original(new_states)
        states, present = list(new_states), device_count()
        if len(states) > present:
            say(
                f"the checkpoint has RNG states for {len(states)} GPUs and this process sees {present}, so the last "
                f"{len(states) - present} were left out. The run resumes, but not with the same random numbers."
            )
        return original(states[:present])

    def restore_if_present(original: Original, new_state: Any, *args: Any, **kwargs: Any) -> Any:
        index, present = index_of(args[0] if args else kwargs.get("device")), device_count()
        if index is None or index < present:
            return original(new_state, *args, **kwargs)
        say(f"this process sees {present} GPUs, so RNG states for GPU {index} and up were left out.", topic="one")
        return None

    edit.wrap("set_rng_state_all", restore_those_present)
    edit.wrap("set_rng_state", restore_if_present)


def index_of(device: object) -> int | None:
    import torch

    return device if device is None or isinstance(device, int) else torch.device(device).index


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import rng
    from compatshim.proof.oracle import stopped, told

    present = torch.cuda.device_count()
    assert not torch.cuda.is_initialized(), "CUDA has started, so the queued call would go untested"
    with told(f"{present + 2} GPUs", "the last 2 were left out"):
        torch.cuda.set_rng_state_all(rng.state(100 + gpu) for gpu in range(present + 2))
        for gpu in range(present):
            rng.assert_seed(gpu, 100 + gpu)

    torch.cuda.random.set_rng_state_all([rng.state(200 + gpu) for gpu in range(present + 1)])
    rng.assert_seed(present - 1, 200 + present - 1)

    for gpu in range(present + 2):
        torch.cuda.set_rng_state(rng.state(300 + gpu), f"cuda:{gpu}")
    rng.assert_seed(present - 1, 300 + present - 1)

    with stopped("wrong size"):
        torch.cuda.set_rng_state_all([rng.state(0)[:3]])
