"""Reentrant gradient checkpointing, the default before 5.0, records a layer only if its input needs a gradient.

Behind frozen embeddings, as with LoRA, none does. Backward then raises an error or, if a head is trainable too,
silently trains only that. Such a model now uses the other mode. If the script chose the mode, under ZeRO-3, and before
4.35, the embeddings' output is made to need a gradient instead.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from . import _checkpointing

PATCH = Patch(
    summary="Train the layers behind frozen embeddings under gradient checkpointing.",
    kind="silent",
    when=("transformers>=4.30,<5.0", "torch"),
    module="transformers.modeling_utils",
    also=("transformers.trainer",),
    symptom=("times a plain loop's", "does not require grad"),
    errors=("transformers/trainer.py >> element 0 of tensors does not require grad",),
    remedy='Pass gradient_checkpointing_kwargs={"use_reentrant": False}.',
    upstream=("huggingface/transformers#42489", "huggingface/transformers#26334"),
    needs=("accelerate", "peft"),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("PreTrainedModel.gradient_checkpointing_enable", enable_and_connect)
    edit.also("transformers.trainer", lambda edit: edit.wrap("Trainer._wrap_model", connect_before_training))


def enable_and_connect(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    connect(model, _checkpointing.mode_was_chosen(args[0] if args else kwargs.get("gradient_checkpointing_kwargs")))
    return result


def connect_before_training(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The script may have frozen the embeddings after it turned checkpointing on."""
    if kwargs.get("training", True):
        models = (module for module in trainer.model.modules() if hasattr(type(module), "enable_input_require_grads"))
        if (model := next(models, None)) is not None:
            connect(model, keep_mode=True)
    return original(trainer, *args, **kwargs)


def connect(model: Any, keep_mode: bool) -> None:
    if not _checkpointing.is_reentrant(model) or not starts_frozen(model):
        return
    if keep_mode or not _checkpointing.leave_reentrant_mode(model):
        model.enable_input_require_grads()
    say("behind frozen embeddings, checkpointed layers would get no gradient; they now do.")


def starts_frozen(model: Any) -> bool:
    """A hook on the embeddings is most likely the usual cure."""
    embeddings: Any = None
    with contextlib.suppress(NotImplementedError):
        embeddings = model.get_input_embeddings()
    if not hasattr(embeddings, "parameters") or any(module._forward_hooks for module in embeddings.modules()):
        return False
    return not any(p.requires_grad for p in embeddings.parameters()) and any(
        p.requires_grad for p in model.parameters()
    )


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import loops
    from compatshim.versions import holds

    loops.checkpointed_lora(device, folder).require()
    if holds("transformers>=4.35"):
        loops.checkpointed_lora(device, folder, gradient_checkpointing_kwargs={"use_reentrant": True}).require()
