"""`load_state` doesn't say which file it can't read. If that is the RNG file it says nothing, and the run goes on with
other random numbers.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .. import _bad_files

PATCH = Patch(
    summary="Name the file that load_state can't read, the RNG file too.",
    kind="guard",
    when=("accelerate>=0.21",),
    module="accelerate.checkpointing",
    symptom="the error doesn't name",
    remedy="Restore the file. Delete an RNG file to go on without it.",
    upstream=("huggingface/accelerate#4308",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("load_accelerator_state", name_the_file)


def name_the_file(original: Original, input_dir: Any, *args: Any, **kwargs: Any) -> Any:
    with _bad_files.named(input_dir, took_effect) as reads:
        result = original(input_dir, *args, **kwargs)
    if reads.failure is not None:
        took_effect()
        raise reads.failure
    return result


def reproduce(device: str, folder: Path) -> None:
    from accelerate import Accelerator

    from compatshim.proof import models, oracle, tampering

    accelerator, model = Accelerator(cpu=device == "cpu"), models.mlp()
    accelerator.prepare(model, oracle.sgd(model))
    accelerator.save_state(str(folder))
    for path in oracle.each(*sorted(folder.iterdir())):
        tampering.require_named(path, tampering.truncate, lambda: accelerator.load_state(str(folder)))
