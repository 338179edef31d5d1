"""`args.local_rank` now stays -1, so a script that saves under `if args.local_rank == 0` saves nothing.

`args.fsdp` has become None or True, where it was a list, and `fsdp="full_shard"` now selects FSDP2, which scripts that
call FSDP1's functions can't save. An old script gets all three as they were.
"""

from __future__ import annotations

import json
import weakref
from pathlib import Path
from typing import Any

from compatshim import era, versions
from compatshim.patch import Editor, OldDefault, Original, Patch

PATCH = Patch(
    summary="Give an old script the local_rank and fsdp values that it reads.",
    kind="legacy",
    when=("transformers>=5.0",),
    module="transformers.training_args",
    symptom=("local_rank is -1", "has no len()"),
    errors=(r"\.fsdp\) >> 'NoneType' has no len",),
    remedy="Use args.local_process_index or args.should_save, and `if args.fsdp`.",
    needs=("accelerate",),
    ranks=2,
)

_earlier: list[tuple[weakref.ref[Any], list[str]]] = []


def correct_earlier_arguments() -> None:
    for reference, options in _earlier:
        if (args := reference()) is not None:
            correct(args, options)
    _earlier.clear()


LOCAL_RANK = OldDefault("local_rank is the process's own", "transformers<5.0", correct_earlier_arguments)


def apply(edit: Editor) -> None:
    edit.old_default(LOCAL_RANK)
    edit.wrap("TrainingArguments.__post_init__", keep_the_old_values)


def keep_the_old_values(original: Original, args: Any) -> None:
    options = args.fsdp.split() if isinstance(args.fsdp, str) else args.fsdp if isinstance(args.fsdp, list) else []
    if options and LOCAL_RANK.wanted and versions.holds("transformers>=5.10"):
        args.fsdp_config = with_fsdp1(args.fsdp_config or {})
    original(args)
    if LOCAL_RANK.wanted:
        correct(args, options)
    elif not era.is_old():
        _earlier[:] = [*(entry for entry in _earlier if entry[0]() is not None), (weakref.ref(args), options)]


def with_fsdp1(config: Any) -> dict[str, Any]:
    if isinstance(config, str):
        config = json.loads(config if config.startswith("{") else Path(config).read_text(encoding="utf-8"))
    return config if {"version", "fsdp_version"} & config.keys() else {**config, "version": 1}


def correct(args: Any, options: list[str]) -> None:
    from transformers.trainer_utils import FSDPOption

    args.local_rank = args.local_process_index
    if not args.fsdp or (args.fsdp is True and options):
        args.fsdp = [FSDPOption(option) for option in options]
    LOCAL_RANK.announce()


def reproduce(device: str, folder: Path) -> None:
    import os

    from transformers import TrainingArguments

    early = TrainingArguments(str(folder), use_cpu=device == "cpu")
    late = TrainingArguments(
        str(folder), use_cpu=device == "cpu", overwrite_output_dir=True, fsdp="full_shard auto_wrap"
    )
    assert early.local_rank == late.local_rank == int(os.environ["LOCAL_RANK"]), f"local_rank is {late.local_rank}"
    assert len(early.fsdp) == 0 and len(late.fsdp) == 2 and "full_shard" in late.fsdp
    assert getattr(late, "fsdp_plugin_args", {}).get("fsdp_version", 1) == 1
