"""For a peft model or another wrapper, Trainer has DDP look for unused parameters.

That search can't see into reentrant checkpoints, so it marks their parameters as done, and backward marks them again.
The model now uses the other mode of checkpointing. If the script chose the mode, and before 4.35, the search is off.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from . import _checkpointing

PATCH = Patch(
    summary="Train LoRA under DDP with gradient checkpointing.",
    kind="crash",
    when=("transformers>=4.30",),
    module="transformers.trainer",
    symptom="Expected to mark a variable ready only once",
    errors=("Expected to mark a variable ready only once",),
    remedy='Pass gradient_checkpointing_kwargs={"use_reentrant": False}.',
    upstream=("huggingface/peft#313",),
    needs=("accelerate", "peft"),
    ranks=2,
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._wrap_model", reconcile)


def reconcile(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    model = original(trainer, *args, **kwargs)
    handler, arguments = trainer.accelerator.ddp_handler, trainer.args
    under_ddp = arguments.world_size > 1 and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
    if under_ddp and getattr(handler, "find_unused_parameters", False) and _checkpointing.is_reentrant(trainer.model):
        chosen = _checkpointing.mode_was_chosen(getattr(arguments, "gradient_checkpointing_kwargs", None))
        still_reentrant = chosen or not _checkpointing.leave_reentrant_mode(trainer.model)
        if not still_reentrant or arguments.ddp_find_unused_parameters is None:
            took_effect()
        if still_reentrant and arguments.ddp_find_unused_parameters is None:
            handler.find_unused_parameters = False
    return model


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import loops
    from compatshim.versions import holds

    settings: dict[str, Any] = {"input_gradients": True, "ddp_backend": "gloo" if device == "cpu" else None}
    loops.checkpointed_lora(device, folder, **settings).require()
    if holds("transformers>=4.35"):
        settings["gradient_checkpointing_kwargs"] = {"use_reentrant": True}
        loops.checkpointed_lora(device, folder, **settings).require()
