"""trl has changed the defaults of its learning rates, length limits, and of GRPO's beta, temperature and loss."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from compatshim import era, versions
from compatshim.patch import Editor, Original, Patch, announcer

from .._defaults import change_defaults

PATCH = Patch(
    summary="Give trl's configs the defaults that the script's own trl had.",
    kind="legacy",
    when=("trl>=0.12",),
    written_for="trl<1.10",
    module="trl",
    symptom="today's defaults",
    remedy="State each setting in the config.",
    also=(
        "trl.trainer.sft_config",
        "trl.trainer.dpo_config",
        "trl.trainer.reward_config",
        "trl.trainer.kto_config",
        "trl.trainer.grpo_config",
    ),
    needs=("transformers", "datasets"),
)

say = announcer(__name__)
# For each field: its old defaults, oldest first, each with the release that changed it.
LOGGING = {"logging_steps": {"0.19": 500}}
SYNCED_REFERENCE: dict[str, Any] = {"ref_model_mixup_alpha": {"0.16": 0.9}, "ref_model_sync_steps": {"0.16": 64}}
HISTORY: dict[str, dict[str, dict[str, Any]]] = {
    "SFTConfig": {**LOGGING, "learning_rate": {"0.12": 5e-5}},
    "DPOConfig": {
        **LOGGING,
        **SYNCED_REFERENCE,
        "learning_rate": {"0.12": 5e-5},
        "max_length": {"0.12": 512, "0.14": None},
        "max_prompt_length": {"0.12": 128, "0.14": None, "0.28": 512},
        "truncation_mode": {"0.15": "keep_start", "0.29": "keep_end"},
        "f_alpha_divergence_coef": {"0.29": 1.0},
    },
    "RewardConfig": {
        **LOGGING,
        "learning_rate": {"0.24": 5e-5},
        "max_length": {"0.14": None},
        "disable_dropout": {"0.14": False},
    },
    "KTOConfig": {
        **LOGGING,
        "learning_rate": {"0.11": 5e-5, "0.12": 5e-7},
        "max_length": {"0.14": 512},
        "max_prompt_length": {"0.14": 128, "0.26": 512},
    },
    "GRPOConfig": {
        **LOGGING,
        **SYNCED_REFERENCE,
        "beta": {"0.19": 0.04},
        "loss_type": {"0.17": "grpo", "0.22": "bnpo"},
        "temperature": {"0.18": 0.9},
        "max_prompt_length": {"0.26": 512},
        "max_completion_length": {"1.10": 256},
    },
}


def apply(edit: Editor) -> None:
    for module, config in zip(PATCH.also, HISTORY):
        edit.also(module, functools.partial(restore, config))


def restore(config: str, edit: Editor) -> None:
    defaults = {}
    for name, history in HISTORY[config].items():
        since = {f"trl>={changed}": default for changed, default in history.items()}
        then = [default for change, default in since.items() if versions.holds(change) and not era.declared(change)]
        if then:
            defaults[name] = then[0]
    change_defaults(edit, config, defaults)
    edit.wrap(f"{config}.__post_init__", functools.partial(fill_in_removed_fields, defaults))


def fill_in_removed_fields(defaults: dict[str, Any], original: Original, config: Any) -> None:
    for name in defaults.keys() - config.__dataclass_fields__.keys():
        vars(config).setdefault(name, defaults[name])
    if used := [f"{name}={value}" for name, value in defaults.items() if vars(config).get(name) == value]:
        say(f"{type(config).__name__} has its old defaults: {', '.join(used)}.")
    original(config)


def reproduce(device: str, folder: Path) -> None:
    from transformers import HfArgumentParser
    from trl import DPOConfig

    (parsed,) = HfArgumentParser(DPOConfig).parse_args_into_dataclasses(["--output_dir", str(folder), "--bf16", "no"])
    assert parsed.learning_rate == 5e-5, f"it got today's defaults: {parsed.learning_rate}"
    assert parsed.max_length == 512 or not PATCH.in_range  # the trainer once filled it in
    if versions.holds("trl>=0.17"):
        from trl import GRPOConfig

        built = GRPOConfig(str(folder), bf16=False, temperature=1.0)
        assert (built.beta, built.loss_type, built.temperature) == (0.04, "grpo", 1.0)
