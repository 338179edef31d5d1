"""trl's configs now turn on bf16 (from 0.19) and gradient checkpointing (from 0.22) unless told otherwise.

An old script gets neither, even if the evidence comes after the config was built. On hardware without bf16 the new
default only raises, so there it is dropped for any script.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import weakref
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, OldDefault, Original, Patch, announcer

from .._defaults import change_defaults

PATCH = Patch(
    summary="Leave bf16 and gradient checkpointing off in an old script's trl config.",
    kind="legacy",
    when=("trl>=0.19",),
    module="trl",
    symptom=("was turned on unasked", "doesn't support bf16"),
    errors=("trl/ >> doesn't support bf16",),
    remedy="Pass bf16=False and gradient_checkpointing=False.",
    upstream=("huggingface/trl#3515", "huggingface/trl#3616"),
    also=(
        "trl.trainer.sft_config",
        "trl.trainer.dpo_config",
        "trl.trainer.reward_config",
        "trl.trainer.kto_config",
        "trl.trainer.grpo_config",
        "trl.trainer.base_config",
    ),
    needs=("transformers", "datasets"),
)

say = announcer(__name__)
CONFIGS = ("SFTConfig", "DPOConfig", "RewardConfig", "KTOConfig", "GRPOConfig", "_BaseConfig")
CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
_unasked: dict[int, tuple[weakref.ref[Any], set[str]]] = {}  # what each config has turned on by itself


def turn_off_in_earlier_configs() -> None:
    for reference, fields in list(_unasked.values()):
        config = reference()
        if config is None or importlib.import_module("accelerate.state").AcceleratorState._shared_state:
            continue  # a trainer has been built with it
        if "bf16" in fields and not config.deepspeed:
            config.bf16, config.mixed_precision = False, "no"
            if os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16":
                os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
            NO_BF16.announce()
        if "gradient_checkpointing" in fields:
            vars(config).update({name: False for name in CHECKPOINTING if name in vars(config)})
            NO_CHECKPOINTING.announce()
    _unasked.clear()


NO_BF16 = OldDefault("no bf16 unasked in trl", "trl<0.19", turn_off_in_earlier_configs)
NO_CHECKPOINTING = OldDefault("no gradient checkpointing unasked in trl", "trl<0.22")


def apply(edit: Editor) -> None:
    edit.old_default(NO_BF16)
    edit.old_default(NO_CHECKPOINTING)
    for module, config in zip(PATCH.also, CONFIGS):
        edit.also(module, functools.partial(restore, config))


def restore(config: str, edit: Editor) -> None:
    if not edit.has(config):
        return
    edit.wrap(f"{config}.__post_init__", settle_the_defaults)
    edit.wrap(f"{config}.__setattr__", note_the_choice)
    if getattr(edit.module, config).gradient_checkpointing is True:  # None tells the default from a choice
        change_defaults(edit, config, {"gradient_checkpointing": None})


def settle_the_defaults(original: Original, config: Any) -> None:
    unasked = {"bf16"} if config.bf16 is None and not config.fp16 else set()
    if all(getattr(config, name, None) is None for name in CHECKPOINTING):
        unasked.add("gradient_checkpointing")
    if "bf16" in unasked and (NO_BF16.wanted or not (config.use_cpu or can_use_bf16())):
        config.bf16 = False
        unasked.remove("bf16")
        NO_BF16.announce() if NO_BF16.wanted else say("there is no bf16 GPU, so trl's default of bf16 is dropped.")
    if "gradient_checkpointing" in unasked:
        vars(config).update({name: not NO_CHECKPOINTING.wanted for name in CHECKPOINTING if hasattr(config, name)})
        if NO_CHECKPOINTING.wanted:
            NO_CHECKPOINTING.announce()
    original(config)
    key = id(config)
    _unasked[key] = (weakref.ref(config, lambda _: _unasked.pop(key, None)), unasked)


def note_the_choice(original: Original, config: Any, name: str, value: object) -> None:
    if id(config) in _unasked:
        _unasked[id(config)][1].discard("gradient_checkpointing" if name in CHECKPOINTING else name)
    original(config, name, value)


def can_use_bf16() -> bool:
    utils = importlib.import_module("transformers.utils")
    return bool(utils.is_torch_bf16_gpu_available() or utils.is_torch_xla_available())


def reproduce(device: str, folder: Path) -> None:
    from trl import SFTConfig

    from compatshim.proof import oracle

    early, chosen = (SFTConfig(str(folder), use_cpu=device == "cpu") for _ in range(2))
    chosen.bf16 = chosen.gradient_checkpointing = True
    with oracle.told("old defaults", "bf16") if PATCH.in_range else contextlib.nullcontext():
        late = SFTConfig(str(folder), use_cpu=device == "cpu", evaluation_strategy="no")
        for args in (early, late):
            checkpointing = args.gradient_checkpointing or getattr(args, "activation_checkpointing", False)
            assert not args.bf16 and not checkpointing, "bf16 or checkpointing was turned on unasked"
    assert chosen.bf16 and chosen.gradient_checkpointing
