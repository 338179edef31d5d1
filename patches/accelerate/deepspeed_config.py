"""`TrainingArguments(deepspeed=...)` switches the process to DeepSpeed, but keeps the config for its Trainer.

A bare `Accelerator()`, such as DDPOTrainer's, then crashes or runs accelerate's default config. Filling in the micro
batch alone would train with the wrong ZeRO stage, accumulation, clipping and precision, so it gets the whole config.
"""

from __future__ import annotations

import inspect
import os
import weakref
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from . import _bare_config
from ._batch_sizes import ACCUMULATION, MICRO, TOTAL, loader_sizes

PATCH = Patch(
    summary="Give a bare Accelerator the DeepSpeed config of TrainingArguments.",
    kind="silent",
    when=("accelerate>=0.21", "transformers>=4.30", "deepspeed"),
    module="transformers.training_args",
    also=("accelerate.accelerator",),
    symptom=("train_micro_batch_size_per_gpu", "properly initialize your accelerator", "mixed_precision'"),
    errors=(
        "accelerate/ >> train_micro_batch_size_per_gpu|properly initialize your accelerator",
        "AcceleratorState has already been initialized and cannot be changed",
        "'AcceleratorState' object has no attribute 'mixed_precision'",
    ),
    remedy="Pass Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=...)).",
    upstream=("huggingface/trl#2388",),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)
latest: list[_bare_config.Given] = []  # the last TrainingArguments' config, if it had one
borrowers: weakref.WeakSet[Any] = weakref.WeakSet()  # the Accelerators that run it
LENT = "lent_by_training_arguments"  # marks a plugin made here, and holds the arguments' micro batch


def apply(edit: Editor) -> None:
    edit.wrap("TrainingArguments.__post_init__", remember_the_config)
    edit.also("accelerate.accelerator", apply_to_accelerator)


def apply_to_accelerator(edit: Editor) -> None:
    edit.wrap("Accelerator.__init__", adopt_the_config)
    edit.wrap("Accelerator.prepare", fit_the_config_to_the_script)


def remember_the_config(original: Original, arguments: Any) -> None:
    original(arguments)
    borrowers.clear()  # the arguments have wiped their state
    latest[:] = [_bare_config.Given.to(arguments)] if arguments.deepspeed else []


def adopt_the_config(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    if not latest:
        original(accelerator, *args, **kwargs)
        return
    options = {**dict(zip(list(inspect.signature(original).parameters)[1:], args)), **kwargs}
    bare = not any(map(options.get, ("deepspeed_plugin", "deepspeed_plugins", "cpu")))
    if hasattr(current_plugin(), LENT) and needs_another_config(options):
        give_up_the_lent_config()
    if bare and lacks_a_config():
        options["deepspeed_plugin"] = plugin_for(latest[0], options)
        if options.get("mixed_precision") is None and latest[0].precision != "no":
            options["mixed_precision"] = latest[0].precision
    plugin = options.get("deepspeed_plugin") or current_plugin()
    if hasattr(plugin, LENT):
        borrowers.add(accelerator)
        if accumulation_asked_for(options) is None:
            options[ACCUMULATION] = plugin.deepspeed_config[ACCUMULATION]
    original(accelerator, **options)


def plugin_for(given: _bare_config.Given, options: dict[str, Any]) -> Any:
    from accelerate.utils import DeepSpeedPlugin

    asked, stated = accumulation_asked_for(options), given.accumulation()
    plugin = DeepSpeedPlugin(hf_ds_config=given.config(asked or stated))
    setattr(plugin, LENT, given.micro_batch)
    say("this Accelerator runs the DeepSpeed config that was given to TrainingArguments.")
    if asked not in (None, stated) and isinstance(given.written.get(ACCUMULATION), int):
        say(f"the Accelerator accumulates {asked} steps, so that replaces the DeepSpeed config's {stated}.")
    return plugin


def current_plugin() -> Any:
    from accelerate.state import AcceleratorState

    state = AcceleratorState._shared_state
    return state.get("deepspeed_plugins") or state.get("deepspeed_plugin")


def lacks_a_config() -> bool:
    from accelerate.state import PartialState

    switched = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    return (switched or PartialState._shared_state.get("distributed_type") == "DEEPSPEED") and not current_plugin()


def accumulation_asked_for(options: dict[str, Any]) -> int | None:
    """The caller's loop is built round its own number, so that beats the config's."""
    if options.get("gradient_accumulation_plugin") is not None:
        return int(options["gradient_accumulation_plugin"].num_steps)
    launchers = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
    return int(launchers) if launchers.isdecimal() else options.get(ACCUMULATION)


def needs_another_config(options: dict[str, Any]) -> bool:
    config, precision = current_plugin().deepspeed_config, options.get("mixed_precision")
    return (
        any(map(options.get, ("deepspeed_plugin", "deepspeed_plugins")))
        or accumulation_asked_for(options) not in (None, config[ACCUMULATION])
        or (precision in ("fp16", "bf16") and not config[precision].get("enabled"))
    )


def give_up_the_lent_config() -> None:
    """All Accelerators share one state, so a later one, such as a Trainer's, replaces the earlier one's config."""
    from accelerate.state import AcceleratorState

    if any(accelerator._optimizers for accelerator in borrowers):
        raise RuntimeError(
            "compatshim: a bare Accelerator is training under DeepSpeed, and a Trainer or another Accelerator would "
            "change its settings, because they share one state. Call its free_memory() before you build the next."
        )
    AcceleratorState._reset_state()


def fit_the_config_to_the_script(original: Original, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    plugin = current_plugin()
    if hasattr(plugin, LENT):
        config = plugin.deepspeed_config
        if config[MICRO] == "auto" and not loader_sizes(objects):
            config[MICRO] = getattr(plugin, LENT)
        _bare_config.default_what_the_model_cannot_size(config, objects)
        if dropped := _bare_config.drop_what_the_script_brings(config, objects):
            say(f"the script's own objects are used, so the DeepSpeed config's {' and '.join(dropped)} is left out.")
    return original(accelerator, *objects, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import json

    import torch
    from accelerate import Accelerator

    from compatshim.proof import bare, models, oracle, reentry
    from compatshim.proof.setups import Setup
    from compatshim.versions import holds

    def parse(config: Any, **settings: Any) -> Any:
        print("scenario:", config, settings)
        return Setup("zero1").arguments(
            device, folder, deepspeed=config, **{"per_device_train_batch_size": 8, **settings}
        )

    path = folder / f"config-{torch.distributed.get_rank()}.json"
    path.write_text(json.dumps(bare.config(train_batch_size="auto")))
    parse(str(path))
    bare.check(Accelerator(), device)
    for loaders in ([bare.loader()], [bare.loader(batch_sampler=True)]):
        parse(bare.config(**{MICRO: "auto"}))
        bare.check(Accelerator(), device, *loaders)
    for stage in (2, 3):
        parse(bare.config(stage, **{MICRO: None, TOTAL: 16}))
        bare.check(Accelerator(), device, stage=stage)
    parse(bare.config(**{ACCUMULATION: None, TOTAL: 16}))
    bare.check(Accelerator(), device)
    if holds("torch>=2.2"):  # before that, gloo has no bfloat16
        parse(bare.config(bf16={"enabled": True}))
        bare.check(Accelerator(), device, bf16=True)

    automatic = dict.fromkeys((MICRO, ACCUMULATION, TOTAL, "gradient_clipping"), "auto")
    sections = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
    }
    parse(
        bare.config(**automatic, **sections),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=bare.CLIP,
    )
    with oracle.told("optimizer and scheduler is left out"):
        bare.check(Accelerator(), device)

    parse(bare.config())
    first = Accelerator()  # as when a script makes one for logging, and another to train with
    bare.check(Accelerator(), device)

    parse(bare.config(**{TOTAL: 16}))
    first = Accelerator()
    with oracle.told("accumulates 3 steps", "config's 2"):
        bare.check(Accelerator(gradient_accumulation_steps=3), device, accumulation=3)

    right = oracle.plain_loop(models.llama(), reentry.batches(), models.causal_loss)
    arguments = Setup("zero2").arguments(device, folder, max_steps=reentry.STEPS)
    helper, model = Accelerator(), models.mlp()
    helper.prepare(model, oracle.sgd(model))
    with oracle.stopped("bare Accelerator is training", "free_memory"):
        reentry.InOrderTrainer(models.llama(), arguments)
    helper.free_memory()
    trainer = reentry.InOrderTrainer(models.llama(), arguments)
    trainer.train()
    right.assert_matched_by(trainer.model)
    assert helper.num_processes == first.num_processes == 2
