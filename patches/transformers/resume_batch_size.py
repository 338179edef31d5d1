"""On resume, the checkpoint's micro-batch size replaces the one that was asked for, which is meant for a size that
`auto_find_batch_size` found. Half the micro-batch with twice the accumulation then doubles the global batch.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed

PATCH = Patch(
    summary="Resume with the micro-batch size that was asked for.",
    kind="silent",
    when=("transformers>=4.36,<5.2",),
    module="transformers.trainer",
    symptom="times the uninterrupted run's",
    remedy="Upgrade to transformers 5.2 or later.",
    upstream=("huggingface/transformers#43718", "huggingface/transformers#43770"),
    needs=("accelerate",),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", use_the_requested_size)


def use_the_requested_size(original: Original, trainer: Any, batch_size: Any = None, *args: Any, **kwargs: Any) -> Any:
    asked, handler = trainer.args.train_batch_size, trainer.callback_handler
    if kwargs.get("resume_from_checkpoint") is None or trainer.args.auto_find_batch_size or batch_size == asked:
        return original(trainer, batch_size, *args, **kwargs)
    say(
        f"the run resumes with micro-batches of {asked}, as asked, not with the checkpoint's {batch_size}. Keep the "
        "global batch as it was, or it resumes at another place in the data."
    )
    begin = handler.on_train_begin

    def record_the_size(arguments: Any, state: Any, control: Any) -> Any:
        state.train_batch_size = asked  # later checkpoints pass it on
        return begin(arguments, state, control)

    trainer._train_batch_size = asked
    with shadowed(handler, "on_train_begin", record_the_size):
        return original(trainer, asked, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import resumes, training

    halved = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    settings: dict[str, Any] = {"optim": "sgd", "max_steps": 3, "stops": [1], "resumed_with": halved, "tolerance": 1e-3}
    resumes.trainer_resume(device, folder, model=training.small_llama, **settings).require()
