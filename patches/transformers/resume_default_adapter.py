"""peft saves the default adapter at the top of a checkpoint, and each other adapter in a folder of its own.

If there is such a folder, as for a reference adapter, Trainer reads only those. The default adapter starts again.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Resume the default adapter of a model that has several.",
    kind="silent",
    when=("transformers>=4.41,<5.23", "peft"),
    module="transformers.trainer",
    symptom="times the uninterrupted run's",
    remedy="Give the trained adapter another name than default, or upgrade to transformers 5.23.",
    needs=("accelerate",),
)

WEIGHTS = "adapter_model.*"

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._load_from_checkpoint", load_the_default_too)


def load_the_default_too(original: Original, trainer: Any, resume_from_checkpoint: str, model: Any = None) -> None:
    original(trainer, resume_from_checkpoint, model)
    folder, model = Path(resume_from_checkpoint), trainer.model if model is None else model
    if trainer.is_fsdp_enabled or not hasattr(model, "get_base_model") or "default" not in model.peft_config:
        return
    if any(folder.glob(WEIGHTS)) and any(folder.glob(f"*/{WEIGHTS}")):
        active = model.active_adapter
        model.load_adapter(str(folder), "default", is_trainable=active == "default")
        model.set_adapter(active)
        say("Trainer would resume only the adapters in the checkpoint's folders; the default one is now loaded too.")


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models, resumes, training

    def with_a_reference() -> Any:
        model = models.with_lora(training.small_llama(), task_type="CAUSAL_LM")
        model.add_adapter("reference", copy.deepcopy(model.peft_config["default"]))
        model.set_adapter("default")
        return model

    resumes.trainer_resume(device, folder, model=with_a_reference, stops=[1], max_steps=2).require()
