"""Trainer can't take up a model that FSDP has already wrapped: on a retry, a second train(), or after evaluate().

From 4.47 it strips the wrappers but keeps the shards, and with them any layer of the user's that has a child named
`module`. Here the model is wrapped once, stays wrapped, and forgets the step that was cut short.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer, marker

from .. import _fsdp

PATCH = Patch(
    summary="Let an FSDP Trainer retry after running out of memory, train twice, or evaluate first.",
    kind="silent",
    when=("transformers>=4.31", "accelerate", "torch>=2.1"),
    module="transformers.trainer",
    symptom=("expected to be in states", "must match the size", "the losses differ"),
    errors=("fsdp/ >> expected to be in states",),
    remedy="Build a new model and Trainer for each attempt.",
    upstream=("huggingface/transformers#34113",),
    needs=("torch>=2.4", "accelerate>=1.0", "peft"),
    ranks=2,
    harness="fsdp",
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", take_up_the_model)
    edit.wrap("Trainer.evaluation_loop", shard_as_for_training)
    if edit.has("unwrap_model"):
        edit.wrap("unwrap_model", keep_inner_wrappers)


def take_up_the_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.is_fsdp_enabled:
        root = _fsdp.root_of(trainer.model)
        if root is not None:
            say("the model is already sharded, so training goes on with its FSDP wrappers as they are.")
            _fsdp.abandon_step(root)
            trainer.model_wrapped = trainer.model  # evaluate() sets only trainer.model
        elif wrapping_failed(trainer):
            say("FSDP failed while it wrapped the model, so the model is wrapped again.")
            _fsdp.unwrap_finished_units(trainer.model)
            trainer.optimizer = None  # it holds the parameters of the failed attempt
    return original(trainer, *args, **kwargs)


def wrapping_failed(trainer: Any) -> bool:
    """accelerate lists the model before it wraps it, and replaces the entry when it has finished."""
    listed = any(_fsdp.uncompiled(model) is trainer.model for model in trainer.accelerator._models)
    groups = getattr(trainer.optimizer, "param_groups", [])
    has_placeholders = any("data_ptr" in vars(p) for group in groups for p in group["params"])  # FSDP2's, in between
    return has_placeholders or (listed and any(map(_fsdp.is_fsdp1, trainer.model.modules())))


def keep_inner_wrappers(original: Original, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Trainer unwraps recursively only to wrap in FSDP again."""
    return model if kwargs.get("recursive") else original(model, *args, **kwargs)


def shard_as_for_training(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The wrapping that evaluate() makes is the one that train() will have to use."""
    accelerator = trainer.accelerator
    if trainer.is_fsdp_enabled and not accelerator._models and _fsdp.root_of(trainer.model) is None:
        if getattr(accelerator, "is_fsdp2", False):
            if not trainer.args.torch_compile and not getattr(trainer, "is_distributed_loading_by_transformers", False):
                shard_without_an_optimizer(trainer)
        elif hasattr(trainer.model, "active_peft_config"):
            use_the_adapter_policy(trainer)
    return original(trainer, *args, **kwargs)


def shard_without_an_optimizer(trainer: Any) -> None:
    """Up to 1.12, accelerate refuses to prepare an FSDP2 model unless an optimizer comes with it."""
    took_effect()
    spare = torch.optim.SGD([{"params": []}], lr=0.0)
    trainer.model, spare = trainer.accelerator.prepare(trainer.model, spare)
    trainer.accelerator._optimizers.remove(spare)


def use_the_adapter_policy(trainer: Any) -> None:
    took_effect()
    if hasattr(trainer, "_fsdp_qlora_plugin_updates"):
        trainer._fsdp_qlora_plugin_updates()
    elif update := getattr(sys.modules["transformers.trainer"], "update_fsdp_plugin_peft", None):
        update(trainer.model, trainer.accelerator)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import reentry
    from compatshim.proof.oracle import each
    from compatshim.proof.setups import Setup
    from compatshim.versions import holds

    plain = [Setup("fsdp1"), Setup("fsdp2")]
    varied = [
        Setup("fsdp1", bf16=True, checkpointing=True),
        Setup("fsdp1", lora=True, flat=True),
        Setup("fsdp1", offload=True, strategy="SHARD_GRAD_OP"),
        Setup("fsdp1", strategy="NO_SHARD"),
        Setup("fsdp2", bf16=True, checkpointing=True),
        Setup("fsdp2", lora=True),
    ]
    runs = [(setup, event) for setup in plain for event in reentry.EVENTS]
    runs += [(setup, event) for setup in varied for event in ("backward", "wrapping", "evaluate first")]
    for setup, event in each(*runs):
        if setup.available and (holds("transformers>=4.39") or not setup.lora):  # earlier, peft's policy isn't used
            reentry.check(setup, event, device, folder)
