"""Trainer's methods have gained and lost parameters, so a subclass's overrides no longer fit their callers or parent.

An override is called with the arguments that it knows. Those that it doesn't know are held, and reach the parent
method when the override calls it. `compute_loss` and `training_step` are in `transformers.old_loss_signature`.
"""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from compatshim import era, versions
from compatshim.editor import MISSING
from compatshim.patch import Editor, Original, Patch, marker

from ._model_code import own_method, takes, takes_any_keyword

PATCH = Patch(
    summary="Call a Trainer subclass's overrides and callbacks with the arguments that they were written for.",
    kind="crash",
    when=("transformers>=4.38",),
    module="transformers.trainer",
    symptom="positional argument",
    errors=(
        r"(_get_train_sampler|_save_checkpoint|_maybe_log_save_evaluate|create_optimizer|Trainer.log)\(\) (takes|"
        "missing) .*positional",
    ),
    remedy="Give the overrides the parent's present parameters, and pass them on.",
    upstream=("shangshang-wang/Tina#4",),
    also=("transformers.trainer_callback",),
    needs=("accelerate",),
)

took_effect = marker(__name__)

# Each method's added parameters, and the last release without each.
GAINED = {
    "_get_train_sampler": {"train_dataset": "4.51"},
    "_maybe_log_save_evaluate": {"grad_norm": "4.37", "start_time": "4.46", "learning_rate": "4.49"},
    "create_optimizer": {"model": "5.2"},
    "get_batch_samples": {"device": "4.49"},
    "log": {"start_time": "4.46"},
}
HELD = "_arguments_held_for_the_parent"


def apply(edit: Editor) -> None:
    base = edit.module.Trainer
    present = {name: inspect.signature(vars(base)[name]) for name in GAINED if name in vars(base)}

    def adapt_overrides(cls: type) -> None:
        for subclass in cls.__mro__:
            for name in present.keys() & vars(subclass).keys():
                method = vars(subclass)[name]
                if subclass is not base and inspect.isfunction(method) and lacking(method, present[name], name):
                    edit.wrap_in(subclass, name, call_the_old_way(present[name], name))
                    for parent in subclass.__mro__[1:]:
                        if name in vars(parent) and not lacking(vars(parent)[name], present[name], name):
                            edit.wrap_in(parent, name, fill_in_what_was_held(present[name], name))

    edit.before_construction("Trainer", adapt_overrides)
    edit.before_construction("Trainer", lambda cls: date_the_script(cls, present))
    if versions.holds("transformers>=4.47"):
        edit.wrap("Trainer._save_checkpoint", drop_the_metrics)
        edit.before_construction("Trainer", lambda cls: supply_the_metrics(edit, cls))
    if versions.holds("transformers>=4.46"):
        edit.also(PATCH.also[0], lambda there: there.wrap_once_old("CallbackHandler.call_event", pass_the_tokenizer))


def date_the_script(cls: type, present: dict[str, inspect.Signature]) -> None:
    """An override that today's Trainer can't call is evidence. It can still call create_optimizer without a model."""
    for name in present.keys() - {"create_optimizer"}:
        method = own_method(cls, name)
        if inspect.isfunction(method) and (unknown := lacking(method, present[name], name)):
            era.note(f"signature of {name}", f"transformers {GAINED[name][unknown[0]]}")
    loss = own_method(cls, "compute_loss")
    if inspect.isfunction(loss) and not takes(loss, "num_items_in_batch") and not takes_any_keyword(loss):
        era.note("signature of compute_loss", "transformers 4.45")


def lacking(method: Any, present: inspect.Signature, name: str) -> list[str]:
    """The added parameters that an override can't take. One with a rest parameter, or renamed ones, takes them."""
    own = inspect.signature(method).parameters
    added = [parameter for parameter in GAINED[name] if parameter in present.parameters and parameter not in own]
    takes_the_rest = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in own.values())
    count = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in own.values())
    if takes_the_rest or count >= len(present.parameters) or count < len(present.parameters) - len(added):
        return []
    return added[len(added) - (len(present.parameters) - count) :]


def call_the_old_way(present: inspect.Signature, name: str) -> Any:
    def hook(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        unknown = lacking(original, present, name)
        try:
            given = present.bind(trainer, *args, **kwargs).arguments
        except TypeError:  # the script calls its own override
            return original(trainer, *args, **kwargs)
        held = {parameter: given.pop(parameter) for parameter in unknown if parameter in given}
        if held:
            took_effect()
        earlier = vars(trainer).get(HELD, {})
        vars(trainer)[HELD] = {**earlier, name: {**earlier.get(name, {}), **held}}
        try:
            return original(*given.values())
        finally:
            vars(trainer)[HELD] = earlier

    return hook


def fill_in_what_was_held(present: inspect.Signature, name: str) -> Any:
    def hook(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        held = vars(trainer).get(HELD, {}).get(name)
        if not held or len(args) + 1 >= len(present.parameters):
            return original(trainer, *args, **kwargs)
        known = [parameter for parameter in list(present.parameters)[1:] if parameter not in held]
        given = {**held, **dict(zip(known, args)), **kwargs}
        return original(*present.bind(trainer, **given).args)

    return hook


def drop_the_metrics(original: Original, trainer: Any, model: Any, trial: Any, metrics: Any = MISSING) -> None:
    """The best checkpoint, which they were for, is now chosen before the call."""
    if metrics is not MISSING:
        took_effect()
    original(trainer, model, trial)


def supply_the_metrics(edit: Editor, cls: type) -> None:
    for subclass in cls.__mro__:
        method = vars(subclass).get("_save_checkpoint")
        if inspect.isfunction(method) and "metrics" in inspect.signature(method).parameters:
            edit.wrap_in(subclass, "_save_checkpoint", pass_this_steps_metrics)


def pass_this_steps_metrics(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    if len(args) + len(kwargs) == 2:
        took_effect()
        entries = [entry for entry in trainer.state.log_history[-8:] if entry["step"] == trainer.state.global_step]
        evaluated = [entry for entry in entries if any(key.startswith("eval_") for key in entry)]
        kwargs["metrics"] = {key: value for entry in evaluated for key, value in entry.items() if key != "step"} or None
    original(trainer, *args, **kwargs)


def reads_the_tokenizer(callback: object) -> bool:
    """As a parameter of one of its own events, or as a key of their keywords."""
    events = (own_method(type(callback), name) for name in dir(type(callback)) if name.startswith("on_"))
    codes = (event.__code__ for event in events if inspect.isfunction(event))
    return any("tokenizer" in (*code.co_varnames, *code.co_consts) for code in codes)


def pass_the_tokenizer(original: Original, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    kwargs.setdefault("tokenizer", handler.processing_class)
    if args[:1] == ("on_train_begin",) and any(map(reads_the_tokenizer, handler.callbacks)):
        took_effect()
    return original(handler, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from transformers import Trainer, TrainingArguments

    from compatshim.proof import models, oracle

    calls = []

    class From2023(Trainer):
        def _get_train_sampler(self) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def create_optimizer(self) -> Any:
            calls.append("create_optimizer")
            return super().create_optimizer()

        def log(self, logs: dict[str, float]) -> None:
            super().log({**logs, "own": 1.0})

        def _maybe_log_save_evaluate(self, loss: Any, model: Any, trial: Any, epoch: int, ignored: Any) -> None:
            assert isinstance(model, torch.nn.Module)
            super()._maybe_log_save_evaluate(loss, model, trial, epoch, ignored)

        def _save_checkpoint(self, model: Any, trial: Any, metrics: Any = None) -> None:
            calls.append(f"saved with {'eval_loss' in metrics}")
            super()._save_checkpoint(model, trial, metrics)

    settings = {
        "optim": "sgd",
        "learning_rate": oracle.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 9e9,
    }
    settings |= {"per_device_train_batch_size": 2, "logging_steps": 1, "eval_steps": 2, "save_steps": 2, "max_steps": 2}
    args = TrainingArguments(str(folder), use_cpu=device == "cpu", report_to=[], **settings)
    args.eval_strategy = args.evaluation_strategy = "steps"
    trainer = From2023(models.llama(), args, train_dataset=models.dataset(4), eval_dataset=models.dataset(2))
    trainer.train()
    oracle.plain_loop(models.llama(), models.tokens(4).split(2), models.causal_loss).assert_matched_by(trainer.model)
    assert calls == ["create_optimizer", "saved with True"] and (folder / "checkpoint-2").is_dir()
    logged = trainer.state.log_history[0]
    assert logged["own"] == 1.0 and (not PATCH.in_range or logged["grad_norm"] > 0)
