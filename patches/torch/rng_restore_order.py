"""Before CUDA starts, torch queues restores but holds seeds back to run last, so an earlier seed beats a restore."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Keep a restored RNG state from being overwritten by an earlier seed.",
    kind="silent",
    when=("torch>=1.13",),
    module="torch.cuda.random",
    symptom="continues from seed 1,",
    remedy="Call torch.cuda.init() before restoring the RNG state.",
    harness="cuda_driver",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("set_rng_state", queue_earlier_seeds_first)


def queue_earlier_seeds_first(original: Original, *args: Any, **kwargs: Any) -> Any:
    from torch import cuda

    held_back = [] if cuda.is_initialized() else [call for call in cuda._lazy_seed_tracker.get_calls() if call]
    if held_back and cuda.device_count():
        cuda._queued_calls.extend(held_back)
        cuda._lazy_seed_tracker.__init__()
        say("the restored GPU RNG state is kept; torch would have overwritten it with the seed that was set earlier.")
    return original(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import rng

    assert not torch.cuda.is_initialized(), "CUDA has started, so nothing would be queued"
    torch.manual_seed(1)
    torch.cuda.set_rng_state_all([rng.state(100)])
    rng.assert_seed(0, 100)
    for unsaved in range(1, torch.cuda.device_count()):
        rng.assert_seed(unsaved, 1)
    torch.manual_seed(2)
    rng.assert_seed(0, 2)
