"""`load_state` reads one RNG file for each rank, and a rank that the checkpoint doesn't know gets none.

That file also holds the position within the accumulation, so the ranks then step at different times. accelerate
0.32 and 0.33 raise KeyError instead.
"""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Let Accelerator.load_state resume on more processes than it saved.",
    kind="silent",
    when=("accelerate>=0.21",),
    module="accelerate.checkpointing",
    symptom=("does not continue from the saved", "KeyError: 'step'"),
    remedy="Copy random_states_0.pkl for each new rank.",
    upstream=("TensorAuto/OpenTau#180",),
    ranks=2,
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("load_accelerator_state", load_nearest_file)


def load_nearest_file(original: Original, *args: Any, **kwargs: Any) -> Any:
    from accelerate.state import PartialState

    call = inspect.signature(original).bind(*args, **kwargs)
    names = (path.stem.rpartition("_")[2] for path in Path(call.arguments["input_dir"]).glob("random_states_*.pkl"))
    saved, rank = sorted(int(name) for name in names if name.isdecimal()), call.arguments["process_index"]
    if saved and saved[-1] + 1 < PartialState().num_processes:
        say(
            f"this rank finds RNG states of {len(saved)} processes and the run has {PartialState().num_processes}; "
            "a rank without one takes the nearest. The run resumes, but not with the same random numbers."
        )
    if saved and rank not in saved:
        call.arguments["process_index"] = saved[rank % len(saved)]  # it names only the RNG file
    return original(*call.args, **call.kwargs)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from accelerate import Accelerator

    from compatshim.proof import models

    accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=4)
    accelerator.prepare(models.mlp())
    accelerator.step = 3
    accelerator.save_state(folder)
    wanted = torch.rand(1)
    if accelerator.process_index == 1:
        (folder / "random_states_1.pkl").unlink()  # now it is as one process would have left it
    accelerator.wait_for_everyone()
    accelerator.step = 0
    accelerator.load_state(folder)
    assert torch.rand(1) == wanted, f"rank {accelerator.process_index} does not continue from the saved RNG state"
    steps = accelerator.gather(torch.tensor([accelerator.step], device=device)).tolist()
    assert steps[0] == steps[1], f"the ranks are at different points of the accumulation: {steps}"
