"""A truncated shard ends `load_checkpoint` with an error that names no file. A checkpoint of another number of ranks
ends it with no word of the way out.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .. import _bad_files
from . import _shards

PATCH = Patch(
    summary="Name the shard that can't be loaded, or the way to resume on other ranks.",
    kind="guard",
    when=("deepspeed>=0.12",),
    module="deepspeed.runtime.engine",
    symptom="the error doesn't name",
    remedy="Restore the file; for other ranks, set COMPATSHIM_ENABLE=deepspeed.reshard_on_resume.",
    needs=("transformers", "accelerate"),
    ranks=1,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedEngine.load_checkpoint", name_the_cause)


def name_the_cause(original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
    from deepspeed.runtime.zero.utils import ZeRORuntimeException

    arguments = _shards.bound(original, engine, *args, **kwargs).arguments
    try:
        with _bad_files.named(arguments["load_dir"], took_effect):
            return original(engine, *args, **kwargs)
    except (ZeRORuntimeException, AssertionError) as error:
        found = _shards.mismatch(engine, arguments)
        if found is None:
            raise
        took_effect()
        raise ZeRORuntimeException(way_out(found)) from error


def way_out(found: _shards.Mismatch) -> str:
    return (
        f"compatshim: {found.folder} holds ZeRO shards for a DP world size of {found.saved}, and this run's is "
        f"{found.running}. COMPATSHIM_ENABLE=deepspeed.reshard_on_resume resumes it through a converted copy, from "
        "DeepSpeed 0.15 on."
    )


def reproduce(device: str, folder: Path) -> None:
    import shutil

    import torch

    from compatshim.proof import models, oracle, resumes, tampering

    engine = resumes.adam_engine(2, models.mlp())
    resumes.step_through(engine, range(1), device)
    engine.save_checkpoint(str(folder), "tag")
    for path in sorted((folder / "tag").glob("*.pt")):
        tampering.require_named(path, tampering.truncate, lambda: engine.load_checkpoint(str(folder)))
    shutil.copy(path, path.with_name(path.name.replace("pp_rank_0", "pp_rank_1")))
    states = folder / "tag/mp_rank_00_model_states.pt"
    torch.save({**engine.checkpoint_engine.load(str(states)), "dp_world_size": 2}, states)
    with oracle.stopped("deepspeed.reshard_on_resume"):
        engine.load_checkpoint(str(folder))
