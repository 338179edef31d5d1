"""On a second train(), Trainer destroys its DeepSpeed engine and then trains with it.

evaluate() before train() is refused under ZeRO-1 and 2. Under ZeRO-3 it builds an engine with no optimizer, and
on the way deletes the config's optimizer and fills the schedule's "auto" values for a run of zero steps.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Let a DeepSpeed Trainer train twice, retry, or evaluate first.",
    kind="crash",
    when=("transformers>=4.30", "accelerate", "deepspeed"),
    module="transformers.trainer",
    symptom=("'NoneType' object has no attribute 'backward'", "'NoneType' object has no attribute 'engine'"),
    errors=(
        "accelerate/accelerator.py|transformers/trainer.py >> 'NoneType' object has no attribute '(backward|engine)'",
    ),
    remedy="Build a new Trainer for each train(), and evaluate only after training.",
    upstream=("huggingface/transformers#44889", "huggingface/transformers#30205"),
    needs=("peft",),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)

ZERO3_HOOKS = ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx")  # the second is their decorator
written_sections: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", train_with_a_new_engine)
    edit.wrap("Trainer.evaluation_loop", evaluate_before_training)


def train_with_a_new_engine(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.is_deepspeed_enabled and trainer.deepspeed is not None:
        took_effect()
        remove_hooks(trainer.deepspeed)
        trainer.model_wrapped, trainer.deepspeed = trainer.model, None
        if type(trainer.lr_scheduler).__name__ == "DeepSpeedSchedulerWrapper":
            trainer.lr_scheduler = None
    if trainer.is_deepspeed_enabled:
        start_from_the_written_sections(trainer)
    return original(trainer, *args, **kwargs)


def start_from_the_written_sections(trainer: Any) -> None:
    """Building an engine uses them up: "auto" gets that run's numbers, and options such as torch_adam are popped."""
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    if trainer in written_sections:
        config.update(copy.deepcopy(written_sections[trainer]))
    else:
        written_sections[trainer] = copy.deepcopy(
            {name: config[name] for name in ("optimizer", "scheduler") if name in config}
        )


def remove_hooks(engine: Any) -> None:
    """Older releases leave some of an engine's hooks on the model when they destroy it."""
    getattr(engine.optimizer, "grad_accs", []).clear()  # these keep its gradient hooks alive
    for module in engine.module.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "") in ZERO3_HOOKS]:
                del hooks[key]


def evaluate_before_training(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not trainer.is_deepspeed_enabled or trainer.deepspeed is not None:
        return original(trainer, *args, **kwargs)
    if trainer.accelerator.state.deepspeed_plugin.hf_ds_config.is_zero3():
        start_from_the_written_sections(trainer)
        return original(trainer, *args, **kwargs)
    took_effect()
    trainer.is_deepspeed_enabled = False  # below ZeRO-3 each rank has the whole model, so no engine is needed
    try:
        return original(trainer, *args, **kwargs)
    finally:
        trainer.is_deepspeed_enabled = True


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import reentry
    from compatshim.proof.oracle import each
    from compatshim.proof.setups import Setup, zero_config

    setups = [Setup("zero2"), Setup("zero1", lora=True), Setup("zero3"), Setup("zero3", lora=True)]
    runs = [(setup, event) for setup in setups for event in ("twice", "evaluate first")]
    for setup, event in each(*runs):
        reentry.check(setup, event, device, folder)
    with contextlib.suppress(NotImplementedError):  # some 2024 releases refuse auto_find_batch_size with DeepSpeed
        for setup, event in each((Setup("zero2"), "backward"), (Setup("zero1"), "forward")):
            reentry.check(setup, event, device, folder)

    optimizer = {"type": "Adam", "params": {"lr": "auto", "torch_adam": True}}
    schedule = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": "auto"}}
    config = zero_config(3, optimizer=optimizer, scheduler=schedule)
    trainer = reentry.InOrderTrainer(
        Setup("zero3").model(), Setup("zero3").arguments(device, folder, max_steps=3, deepspeed=config)
    )
    trainer.evaluate()
    for _ in range(2):
        trainer.train()
        engine = trainer.model_wrapped
        ran = (type(engine.basic_optimizer).__name__, engine.lr_scheduler.total_num_steps, engine.global_steps)
        assert ran == ("AdamW", 3, 3), f"the config's optimizer and schedule did not run: {ran}"
