"""A truncated or foreign file ends a load with its reader's error, which doesn't say which of the files it was."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .. import _bad_files

PATCH = Patch(
    summary="Name the file when a Trainer checkpoint or a saved model can't be loaded.",
    kind="guard",
    when=("transformers>=4.30", "torch"),
    module="transformers.trainer_callback",
    also=("transformers.trainer", "transformers.modeling_utils"),
    symptom="the error doesn't name",
    remedy="Restore the file, or use an earlier checkpoint.",
    needs=("accelerate",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("TrainerState.load_from_json", name_the_state_file)
    edit.also("transformers.trainer", guard_trainer)
    edit.also("transformers.modeling_utils", lambda edit: edit.wrap("PreTrainedModel.from_pretrained", name_weights))


def guard_trainer(edit: Editor) -> None:
    for method in ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state"):
        edit.wrap(f"Trainer.{method}", name_the_file)


def name_the_file(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoint = args[0] if args else kwargs.get("checkpoint", kwargs.get("resume_from_checkpoint"))
    if checkpoint is None:
        return original(trainer, *args, **kwargs)
    with _bad_files.named(checkpoint, took_effect):
        return original(trainer, *args, **kwargs)


def name_the_state_file(original: Original, cls: Any, json_path: str) -> Any:
    try:
        saved = json.loads(Path(json_path).read_text(encoding="utf-8"))
        if not isinstance(saved, dict) or not isinstance(saved.get("global_step"), int):
            raise ValueError("it has no global_step, so it is not a Trainer's state")
    except ValueError as error:
        took_effect()
        raise _bad_files.unreadable(json_path, error) from error
    return original(cls, json_path)


def name_weights(original: Original, cls: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(cls, *args, **kwargs)
    except Exception as error:
        folder = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        if type(error).__name__ == "SafetensorError" and folder and (damaged := _bad_files.first_damaged(folder)):
            took_effect()
            raise _bad_files.unreadable(damaged, error) from error
        raise


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import resumes, tampering, training

    def trainer() -> Any:
        return resumes.trainer_for(device, folder, "ddp", training.small_llama, 4, max_steps=2)

    def resume() -> None:
        trainer().train(resume_from_checkpoint=str(checkpoint))

    trainer().train()
    checkpoint = folder / "checkpoint-1"
    (weights,) = [*checkpoint.glob("model.safetensors"), *checkpoint.glob("pytorch_model.bin")]
    for name in (weights.name, "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"):
        tampering.require_named(checkpoint / name, tampering.truncate, resume)
    tampering.require_named(checkpoint / "optimizer.pt", lambda path: torch.save({"other": 1}, path), resume)
    tampering.require_named(checkpoint / "trainer_state.json", lambda path: path.write_text("{}"), resume)
    tampering.require_named(
        weights, tampering.truncate, lambda: type(training.small_llama()).from_pretrained(checkpoint)
    )
