"""transformers 5.0 dropped `Trainer(tokenizer=...)` for `processing_class`, and made several methods plain functions.

The tokenizer can't just be ignored: it pads the batches, and is saved beside the weights.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from compatshim import callers
from compatshim.patch import Editor, Original, Patch, marker

from .._fields import renamed
from .._members import restore_members

PATCH = Patch(
    summary="Accept Trainer(tokenizer=...), trainer.tokenizer and the Trainer methods that were removed.",
    kind="crash",
    when=("transformers>=5.0",),
    module="transformers.trainer",
    symptom="unexpected keyword argument 'tokenizer'",
    errors=(
        r"\b(Seq2Seq)?Trainer.__init__\(\) got an unexpected keyword argument 'tokenizer'",
        "Trainer' object has no attribute '(tokenizer|_nested_gather|_rotate_checkpoints|use_apex)'",
    ),
    remedy="Pass and read processing_class instead.",
    upstream=("huggingface/transformers#32385", "huggingface/trl#6168"),
    also=("transformers.trainer_seq2seq",),
    needs=("accelerate",),
)

took_effect = marker(__name__)

LAST = "transformers 4.57"
# What copies of training_step and create_optimizer ask about. Each belonged to a backend that is gone.
SWITCHES = {"do_grad_scaling": False, "sharded_ddp": None, "use_apex": False, "use_cpu_amp": False}
KEYWORDS = {"tokenizer": renamed("processing_class")}


def apply(edit: Editor) -> None:
    edit.wrap("Trainer.__init__", take_the_tokenizer)
    edit.wrap("Trainer.train", take_the_model_path)
    edit.also("transformers.trainer_seq2seq", lambda there: there.wrap("Seq2SeqTrainer.__init__", take_the_tokenizer))
    tokenizer = property(lambda self: self.processing_class, lambda self, new: setattr(self, "processing_class", new))
    methods = (_nested_gather, _rotate_checkpoints, _sorted_checkpoints, num_tokens)
    restore_members(edit, "Trainer", LAST, {"tokenizer": tokenizer, **{method.__name__: method for method in methods}})
    restore_members(edit, "Trainer", LAST, {name: always(off) for name, off in SWITCHES.items()})


def always(value: object) -> property:
    return property(lambda trainer: value)


def take_the_tokenizer(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    if "tokenizer" in kwargs and callers.of_keyword().admit("Trainer(tokenizer=...)", LAST):
        took_effect()
        tokenizer = kwargs.pop("tokenizer")
        if tokenizer is not None:
            if kwargs.get("processing_class") not in (None, tokenizer):
                raise ValueError("Trainer got a tokenizer and another processing_class; both name the same argument")
            kwargs["processing_class"] = tokenizer
    original(trainer, *args, **kwargs)


def take_the_model_path(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "model_path" in kwargs and callers.of_keyword().admit("train(model_path=...)", LAST):
        took_effect()
        kwargs["resume_from_checkpoint"] = kwargs.pop("model_path")
    return original(trainer, *args, **kwargs)


def _nested_gather(self: Any, tensors: Any, name: str | None = None) -> Any:
    return importlib.import_module("transformers.trainer_pt_utils").nested_gather(
        tensors, self.args.parallel_mode, name
    )


def _sorted_checkpoints(self: Any, output_dir: Any = None, checkpoint_prefix: str = "checkpoint", **how: Any) -> Any:
    sort = importlib.import_module("transformers.trainer_utils").sort_checkpoints
    return sort(output_dir, checkpoint_prefix, best_model_checkpoint=self.state.best_model_checkpoint, **how)


def _rotate_checkpoints(self: Any, use_mtime: bool = False, output_dir: Any = None) -> None:
    rotate = importlib.import_module("transformers.trainer_utils").rotate_checkpoints
    rotate(output_dir, self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime)


def num_tokens(self: Any, train_dl: Any, max_steps: int | None = None) -> int:
    counts = (int(batch["input_ids"].numel()) for batch in train_dl)
    return sum(counts) if max_steps is None else next(counts, 0) * max_steps


def reproduce(device: str, folder: Path) -> None:
    from transformers import AutoTokenizer, Trainer, TrainingArguments

    from compatshim.proof import models, texts

    tokenizer = texts.tokenizer()
    args = TrainingArguments(str(folder), use_cpu=device == "cpu", max_steps=3, save_steps=1)
    trainer = Trainer(model=models.llama(), args=args, tokenizer=tokenizer, train_dataset=models.dataset(8))
    trainer.train()
    assert trainer.tokenizer is tokenizer
    args.save_total_limit = 1
    trainer._rotate_checkpoints(output_dir=str(folder))
    assert [Path(path).name for path in trainer._sorted_checkpoints(str(folder))] == ["checkpoint-3"]
    assert AutoTokenizer.from_pretrained(folder / "checkpoint-3").get_vocab() == tokenizer.get_vocab()
