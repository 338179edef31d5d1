"""`prepare()` wraps whatever it is given, also a model that it has wrapped before.

That nests DDP in DDP, shards FSDP's shards, or checkpoints each layer twice. Here it returns the first wrapper.
"""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compatshim.patch import Editor, Original, Patch, marker

from .. import _fsdp

PATCH = Patch(
    summary="Make a second prepare() of a DDP or FSDP model harmless.",
    kind="crash",
    when=("accelerate>=0.21", "torch>=2.1"),
    module="accelerate.accelerator",
    symptom=("not already have FSDP applied", "FSDP auto wrapping requires"),
    errors=("not already have FSDP applied|FSDP auto wrapping requires",),
    remedy="Prepare each model once.",
    upstream=("huggingface/accelerate#3977", "huggingface/transformers#34113"),
    needs=("torch>=2.4", "accelerate>=1.0", "transformers"),
    ranks=2,
    harness="fsdp",
)

took_effect = marker(__name__)

# In the model's own dict: a table here would keep it alive, and as a plain attribute it would become a submodule.
WRAPPERS = "_sharded_as"
ddp_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those that accelerate made


class Uncopied(tuple[nn.Module, ...]):
    """A copy or a pickle of the model gets an empty tuple, not the wrappers with their process group."""

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()]]:
        return tuple, ()


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator.prepare", prepare_the_rest)
    edit.wrap("Accelerator.prepare_model", prepare_model_once)
    if edit.has("fsdp2_apply_ac"):
        edit.wrap("fsdp2_apply_ac", checkpoint_once)


def prepare_model_once(original: Original, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    bare = _fsdp.uncompiled(model)
    if bare in ddp_wrappers:
        took_effect()
        if not any(listed is model or listed is bare.module for listed in accelerator._models):
            accelerator._models.append(bare.module)  # as the first prepare listed it
        return model
    if vars(bare).get(WRAPPERS):
        prepared, root = vars(bare)[WRAPPERS]
        if prepared is not root:
            prepared._modules["_orig_mod"] = root  # unwrap_model() cuts FSDP out of a compiled model, in place
        return take_up(accelerator, prepared)
    prepared = original(accelerator, model, *args, **kwargs)
    wrapper = _fsdp.uncompiled(prepared)
    if wrapper is not bare and isinstance(wrapper, nn.parallel.DistributedDataParallel):
        ddp_wrappers.add(wrapper)
    elif wrapper is not bare and _fsdp.is_fsdp1(wrapper):
        vars(bare)[WRAPPERS] = Uncopied((prepared, wrapper))
    return prepared


def prepare_the_rest(original: Original, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    """FSDP2 shards in place, outside prepare_model, and takes an optimizer only together with its model."""
    models = [item for item in objects if isinstance(item, nn.Module)]
    if len(models) != 1 or not getattr(accelerator, "is_fsdp2", False):
        return original(accelerator, *objects, **kwargs)
    if not (is_marked(models[0]) and _fsdp.root_of(models[0]) is not None):
        return original(accelerator, *objects, **kwargs)
    prepared = {id(models[0]): take_up(accelerator, models[0])}
    for item in objects:  # before the schedulers, which look for their optimizer
        if isinstance(item, torch.optim.Optimizer):
            prepared[id(item)] = prepared_optimizer(accelerator, item)
    placements = kwargs.get("device_placement") or [None] * len(objects)
    result = tuple(
        prepared[id(item)] if id(item) in prepared else original(accelerator, item, device_placement=[placement])
        for item, placement in zip(objects, placements)
    )
    return result if len(result) > 1 else result[0]


def prepared_optimizer(accelerator: Any, optimizer: torch.optim.Optimizer) -> Any:
    known = next((listed for listed in accelerator._optimizers if listed.optimizer is optimizer), None)
    prepared = known or accelerator.prepare_optimizer(optimizer)
    prepared._is_accelerate_prepared = True
    return prepared


def take_up(accelerator: Any, wrapper: nn.Module) -> nn.Module:
    took_effect()
    if not any(listed is wrapper for listed in accelerator._models):  # after free_memory(): a new attempt
        _fsdp.abandon_step(_fsdp.root_of(wrapper))
        accelerator._models.append(wrapper)
    return wrapper


def is_marked(model: nn.Module) -> bool:
    return any(vars(layer).get("_is_accelerate_prepared") for layer in (model, _fsdp.uncompiled(model)))


def checkpoint_once(original: Original, accelerator: Any, model: nn.Module) -> Any:
    """A prepare that ran out of memory has checkpointed the layers already."""
    if vars(model).get("_is_checkpointed_by_accelerate"):
        took_effect()
        return model
    checkpointed = original(accelerator, model)
    vars(model)["_is_checkpointed_by_accelerate"] = True
    return checkpointed


def reproduce(device: str, folder: Path) -> None:
    import pickle

    from accelerate import Accelerator

    from compatshim.proof import models, twice
    from compatshim.proof.oracle import each
    from compatshim.proof.setups import Setup

    setups = [Setup("fsdp1"), Setup("fsdp1", checkpointing=True), Setup("fsdp2", checkpointing=True), Setup("ddp")]
    for setup, again in each(*((setup, again) for setup in setups for again in twice.WAYS)):
        if setup.available:
            twice.check(setup, again, device)

    Setup("fsdp1").start()
    model = models.mlp()
    Accelerator().prepare(model)
    plain_attributes = {name: value for name, value in vars(model).items() if isinstance(value, tuple)}
    assert b"compatshim" not in pickle.dumps(plain_attributes), "a pickle of the model would need compatshim"
