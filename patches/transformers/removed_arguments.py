"""TrainingArguments has lost 35 fields, and two values of others. Subclasses and argument parsers reject them too.

Each is translated, accepted where it has no effect, or refused with its replacement. `gradient_checkpointing` is
now copied to another field once, at construction, so a later assignment is copied too.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from compatshim import callers, era, versions
from compatshim.patch import Editor, Original, Patch, announcer, marker

from .._fields import accept_old_fields, old_fields, restore_fields
from .._options import accept_old_options
from ._old_fields import FIELDS

PATCH = Patch(
    summary="Accept the removed TrainingArguments fields, by keyword, command line, JSON, YAML or assignment.",
    kind="crash",
    when=("transformers>=4.35",),
    module="transformers.training_args",
    symptom=("unexpected keyword argument", "are not used by the HfArgumentParser"),
    errors=(
        r"(Arguments|Config|Args).__init__\(\) got an unexpected keyword argument '{fields:TrainingArguments}'",
        "not used by the HfArgumentParser: .*'(--)?{fields:TrainingArguments}'",
        "(Arguments|Config)' object has no attribute '{fields:TrainingArguments}'",
        "None is not supported, only azure_ml|conflicting option strings?: --trust_remote_code",
    ),
    remedy="Use the fields that docs/removed.md names.",
    upstream=("huggingface/transformers#41017", "huggingface/transformers#36946"),
    also=("transformers.hf_argparser", "transformers.integrations.integration_utils"),
    needs=("accelerate",),
)

say = announcer(__name__)
took_effect = marker(__name__)
TWINS = {"gradient_checkpointing": "activation_checkpointing"}
TWINS |= {f"{old}_kwargs": f"{new}_kwargs" for old, new in TWINS.items()}


def apply(edit: Editor) -> None:
    restore_fields(edit, "transformers", "TrainingArguments", FIELDS)
    edit.wrap("TrainingArguments.__post_init__", translate_old_values)
    accept_old_fields(edit, "TrainingArguments")
    edit.wrap("TrainingArguments.to_dict", include_old_fields)
    edit.also("transformers.hf_argparser", accept_old_options)
    if "activation_checkpointing" in edit.module.TrainingArguments.__dataclass_fields__:
        edit.wrap("TrainingArguments.__setattr__", assign_both_twins)
    if "warmup_ratio" in old_fields(edit.module.TrainingArguments):
        edit.replace("TrainingArguments.warmup_steps", WarmupSteps())
    if "logging_dir" in old_fields(edit.module.TrainingArguments):
        edit.also(PATCH.also[1], lambda there: there.wrap("TensorBoardCallback.on_train_begin", log_to_the_folder))


class WarmupSteps:
    """The library finds a ratio here. A script that gave `warmup_ratio` expects the 0 that it left."""

    def __get__(self, args: Any, owner: type) -> Any:
        steps = 0 if args is None else vars(args).get("warmup_steps", 0)
        return 0 if steps and steps < 1 and vars(args).get("warmup_ratio") and callers.is_script() else steps

    def __set__(self, args: Any, steps: float) -> None:
        vars(args)["warmup_steps"] = steps
        if not steps and vars(args).get("warmup_ratio"):
            old_fields(type(args))["warmup_ratio"].translate(args)


def translate_old_values(original: Original, args: Any) -> None:
    if args.report_to is None and versions.holds("transformers>=5.0"):
        era.note("report_to=None", "transformers 4.57")
        say("report_to=None meant every installed logger, and is taken as none. Name those that you want.")
        args.report_to = "none"
    if args.optim == "adamw_hf" and versions.holds("transformers>=4.50"):
        era.note("optim='adamw_hf'", "transformers 4.49")
        say("optim='adamw_hf' is taken as 'adamw_torch', which differs only in where it adds eps and the decay.")
        args.optim = "adamw_torch"
    original(args)


def include_old_fields(original: Original, args: Any) -> dict[str, Any]:
    """So that a copy made from the dict keeps them. Tokens are in it already, masked, under their new names."""
    given = {name: vars(args).get(name) for name in ("logging_dir", "overwrite_output_dir", "save_safetensors")}
    old = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in given.items()}
    return {**{name: value for name, value in old.items() if value is not None}, **original(args)}


def assign_both_twins(original: Original, args: Any, name: str, value: object) -> None:
    original(args, name, value)
    if name in TWINS and "fsdp_plugin_args" in vars(args):  # set at the end of __post_init__
        took_effect()
        original(args, TWINS[name], value)


def log_to_the_folder(original: Original, callback: Any, args: Any, *more: Any, **kwargs: Any) -> Any:
    if vars(args).get("logging_dir") is not None:
        callback.logging_dir = os.path.expanduser(vars(args)["logging_dir"])
    return original(callback, args, *more, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import dataclasses

    from transformers import HfArgumentParser, Trainer, TrainingArguments

    from compatshim.proof import models

    own = dataclasses.make_dataclass("Own", [("limit", int, 8)], bases=(TrainingArguments,))
    given = {"output_dir": str(folder), "sharded_ddp": "", "evaluation_strategy": "steps", "warmup_ratio": 1.0}
    given |= {"eval_steps": 2, "max_steps": 4, "logging_steps": 1, "no_cuda": device == "cpu", "report_to": "none"}
    words = [word for name, value in given.items() for word in (f"--{name}", str(value))]
    parser = HfArgumentParser(own)
    for args in (*parser.parse_args_into_dataclasses(words), *parser.parse_dict(given), own(**given)):
        assert args.eval_strategy == "steps" if hasattr(args, "eval_strategy") else args.evaluation_strategy == "steps"
        assert (args.warmup_ratio, args.warmup_steps, dataclasses.replace(args).get_warmup_steps(50)) == (1.0, 0, 50)
    args.gradient_checkpointing, args.save_strategy = True, "no"
    trainer = Trainer(models.llama(), args, train_dataset=models.dataset(8), eval_dataset=models.dataset(2))
    trainer.train()
    history = trainer.state.log_history
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [2, 4]
    rates = [entry["learning_rate"] for entry in history if "learning_rate" in entry][:3]
    assert rates == sorted(set(rates)) and trainer.model.is_gradient_checkpointing
