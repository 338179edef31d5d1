"""A single process saves one GPU's RNG state, a distributed run saves a list, and each can restore only its own.

A checkpoint that is read with `map_location="cuda"` also has its states on the GPU, where torch refuses them.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Resume a single process's RNG state in a distributed run, and the reverse.",
    kind="crash",
    when=("torch>=1.13",),
    module="torch.cuda.random",
    symptom="RNG state is wrong size",
    errors=("RNG state is wrong size",),
    remedy="Give set_rng_state one CPU tensor, and set_rng_state_all a list of them.",
    harness="cuda_driver",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("set_rng_state_all", accept_one_state)
    edit.wrap("set_rng_state", accept_a_list)


def accept_one_state(original: Original, new_states: Any) -> Any:
    import torch

    if torch.is_tensor(new_states) and new_states.dim() == 1:
        took_effect()
        return torch.cuda.set_rng_state(new_states)
    return original(new_states)


def accept_a_list(original: Original, new_state: Any, device: Any = "cuda") -> Any:
    import torch

    if isinstance(new_state, (list, tuple)) and new_state and all(map(torch.is_tensor, new_state)):
        took_effect()
        index = device if isinstance(device, int) else torch.device(device).index
        new_state = new_state[(torch.cuda.current_device() if index is None else index) % len(new_state)]
    if getattr(new_state, "is_cuda", False):
        took_effect()
    return original(new_state.cpu() if getattr(new_state, "is_cuda", False) else new_state, device)


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import rng
    from compatshim.proof.oracle import stopped

    torch.cuda.init()
    torch.cuda.set_rng_state_all(rng.state(100))
    rng.assert_seed(0, 100)
    torch.cuda.set_rng_state([rng.state(200), rng.state(201)])
    rng.assert_seed(0, 200)
    torch.save([rng.state(300)], folder / "states.pt")
    torch.cuda.set_rng_state_all(torch.load(folder / "states.pt", map_location=device, weights_only=True))
    rng.assert_seed(0, 300)
    with stopped("wrong size"):
        torch.cuda.set_rng_state_all(rng.state(0)[:3])
