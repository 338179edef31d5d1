"""trl 0.22 moved its warnings to accelerate's logger, which raises an error until an Accelerator has been built.

A diffusion pipeline without LoRA weights warns sooner, and so do DDPO and AlignProp without an `image_samples_hook`.
Such a message goes to the plain logger: starting accelerate for it would fix the backend before a trainer chooses one.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Let trl 0.22 and 0.23 log a warning before accelerate has started, as DDPO and AlignProp do.",
    kind="crash",
    when=("trl>=0.22,<0.24",),
    module="accelerate.logging",
    symptom="You must initialize the accelerate state",
    errors=("(?s)trl/(models|trainer)/.*accelerate/logging.py >> You must initialize the accelerate state",),
    remedy="Call accelerate.PartialState() before you build the pipeline.",
    needs=("diffusers", "peft", "trl>=0.9.4,<0.24"),
    ranks=2,
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("MultiProcessAdapter.log", log_plainly_until_started)


def log_plainly_until_started(original: Original, adapter: Any, /, *args: Any, **kwargs: Any) -> Any:
    from accelerate import PartialState

    if PartialState._shared_state or not adapter.logger.name.startswith("trl."):
        return original(adapter, *args, **kwargs)
    took_effect()
    return adapter.logger.log(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from accelerate.logging import get_logger

    from compatshim.proof import diffusion
    from compatshim.proof.oracle import each, stopped
    from compatshim.proof.setups import start_afresh

    for kind in each("DDPO", "AlignProp"):
        start_afresh()
        diffusion.train_and_check(diffusion.trainer(kind, folder / kind, accelerator_kwargs={"cpu": device == "cpu"}))
    start_afresh()
    with stopped("You must initialize"):
        get_logger("script").warning("A script's own logger keeps accelerate's rule.")
