"""ZeRO's optimizer shards fit only the number of ranks that wrote them.

Rank 0 converts the checkpoint to DeepSpeed's universal form, in a new folder beside it, and every rank loads that. The
original is only read. DeepSpeed's converter unpickles without limits, so from torch 2.6 each file must first pass the
restricted loader. It knows only Adam's state, and any other is refused instead of dropped.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer, marker
from compatshim.versions import holds

from .. import _bad_files, _ranks
from .._shadow import shadowed
from .._unpickling import deepspeed_allowed
from . import _shards

PATCH = Patch(
    summary="Resume a ZeRO checkpoint on another number of ranks.",
    kind="opt-in",
    when=("deepspeed>=0.15", "torch>=2.1"),
    module="deepspeed.runtime.engine",
    symptom="DP world size",
    errors=("used a DP world size of",),
    remedy="Convert with deepspeed.checkpoint.ds_to_universal, and set load_universal in the config.",
    upstream=("deepspeedai/DeepSpeed#2898",),
    cost="Up to twice the checkpoint's size beside it until it is loaded, on a disk that all ranks see, and two "
    "collectives in which they wait for rank 0.",
    needs=("deepspeed>=0.15", "transformers", "accelerate"),
    ranks=2,
    harness="deepspeed",
)

ADAM_STATE = {"exp_avg", "exp_avg_sq"}
TAG = "universal"

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedEngine.load_checkpoint", load_converted)


def load_converted(original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
    call = _shards.bound(original, engine, *args, **kwargs)
    found = _shards.mismatch(engine, call.arguments)
    if found is None:
        return original(engine, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        outcome: list[Any] = [None]
        if _ranks.rank() == 0:
            try:
                scratch = stack.enter_context(scratch_beside(Path(call.arguments["load_dir"])))
                outcome = [(scratch, convert(found, Path(scratch, TAG), engine))]
            except Exception as error:  # the other ranks must hear of it
                outcome = [f"compatshim: {found.folder} can't be resharded: {type(error).__name__}: {error}"]
        torch.distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], str):
            raise RuntimeError(outcome[0])
        scratch, groups = outcome[0]
        call.arguments.update(load_dir=scratch, tag=TAG)
        with shadowed(engine, "load_universal_checkpoint", lambda: True):
            path, client_state = original(*call.args, **call.kwargs)
        torch.distributed.barrier()
    separate_the_groups(engine.optimizer.optimizer, groups)
    load_buffers(engine, found.folder / Path(path).name)
    say(f"{found.folder} was written by {found.saved} ranks, and now runs on {found.running}.")
    return str(found.folder / Path(path).name), client_state


def scratch_beside(checkpoint: Path) -> tempfile.TemporaryDirectory[str]:
    parent = checkpoint.resolve().parent
    return tempfile.TemporaryDirectory(prefix=".resharding-", dir=parent if os.access(parent, os.W_OK) else None)


def convert(found: _shards.Mismatch, target: Path, engine: Any) -> list[dict[str, Any]]:
    """Returns the settings of each parameter group."""
    from deepspeed.checkpoint import ds_to_universal

    groups = inspect_files(found, engine)
    options = ["--input_folder", str(found.folder), "--output_folder", str(target), "--inject_missing_state"]
    with shadowed(sys, "argv", ["ds_to_universal", *options, "--num_extract_workers=1", "--num_merge_workers=1"]):
        arguments = ds_to_universal.parse_arguments()
    with contextlib.redirect_stdout(sys.stderr), restricted():
        ds_to_universal.main(arguments)
    return groups


def restricted() -> contextlib.AbstractContextManager[Any]:
    return deepspeed_allowed() if holds("torch>=2.6") else contextlib.nullcontext()


def read(path: Path) -> Any:
    with restricted(), _bad_files.named(path.parent, took_effect):
        return torch.load(path, map_location="cpu", mmap=True)


def inspect_files(found: _shards.Mismatch, engine: Any) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = []
    for path in sorted(found.folder.glob("*.pt")):
        saved = read(path)
        if "dp_world_size" in saved:
            require_every_shard(found, saved["dp_world_size"])
            tell_of_another_batch(saved, engine.train_batch_size())
        elif "optimizer_state_dict" in saved:
            zero = saved["optimizer_state_dict"]
            optimizer = zero.get("base_optimizer_state") or zero["optimizer_state_dict"]
            if any(state.keys() - {"step"} != ADAM_STATE for state in optimizer["state"].values()):
                raise ValueError(
                    f"{path} holds the state of another optimizer than Adam, which DeepSpeed can't convert"
                )
            if "fp32_flat_groups" in zero and len(optimizer["state"]) > 1 and holds("deepspeed<0.18"):
                raise ValueError("under ZeRO-3, several parameter groups can be converted only from DeepSpeed 0.18")
            groups = [{key: group[key] for key in group.keys() - {"params"}} for group in optimizer["param_groups"]]
    return groups


def require_every_shard(found: _shards.Mismatch, ranks: int) -> None:
    for rank in range(ranks):
        if not any(found.folder.glob(f"*zero_pp_rank_{rank}_*_optim_states.pt")):
            raise FileNotFoundError(f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt is missing")


def tell_of_another_batch(saved: dict[str, Any], batch: int) -> None:
    if saved["global_steps"] and saved["global_samples"] != batch * saved["global_steps"]:
        before = saved["global_samples"] / saved["global_steps"]
        say(f"the global batch was {before:g} and is now {batch}, so the run will not continue as it would have.")


def separate_the_groups(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    """ZeRO-3 gives every group the first one's rate and weight decay, and one step count that each then advances."""
    for group, saved in zip(optimizer.param_groups, groups):
        group.update(saved)
    for state in optimizer.state.values():
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].clone()


def load_buffers(engine: Any, path: Path) -> None:
    """Most releases leave buffers, such as running statistics, out of a universal load."""
    buffers = dict(engine.module.named_buffers())
    if buffers.keys() & engine.module.state_dict().keys():
        for name, value in (read(path)["module"] or {}).items():
            if name in buffers:
                buffers[name].copy_(value)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import resharding

    resharding.check(device, folder)
