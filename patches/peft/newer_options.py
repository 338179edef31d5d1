"""An adapter's config lists every option of the peft that saved it.

Before 0.14 an option that peft doesn't know is an error, even if it is switched off. From 0.14 it is dropped with a
warning, even if it is switched on, and another model is loaded than the one that was trained. Options that are off are
now left out, and any other is refused with the version that it needs. The file is not changed.
"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from compatshim import versions
from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Load an adapter from a later peft, unless it uses an option that this one lacks.",
    kind="guard",
    when=("peft>=0.5",),
    module="peft.config",
    symptom=("got an unexpected keyword argument", "went on without an error"),
    errors=(r"peft/ >> Config.__init__\(\) got an unexpected keyword argument",),
    remedy="Upgrade peft to the release that saved the adapter.",
    upstream=("huggingface/peft#1979", "huggingface/peft#2038"),
    needs=("transformers",),
)

took_effect = marker(__name__)

ADDED_IN = {
    "0.6": "rank_pattern alpha_pattern",
    "0.7": "megatron_config loftq_config",
    "0.8": "use_rslora",
    "0.9": "use_dora",
    "0.10": "layer_replication",
    "0.14": "exclude_modules eva_config lora_bias oft_block_size",
    "0.15": "trainable_token_indices corda_config",
    "0.16": "use_qalora use_cayley_neumann",
    "0.17": "target_parameters",
    "0.18": "alora_invocation_tokens arrow_config ensure_weight_tying",
    "0.19": "lora_ga_config use_bdlora",
    "0.20": "velora_config monteclora_config",
    "0.21": "kasa_config",
    "0.22": "astra_config",
}
# These say who saved the file, or matter only when another option is on.
NEVER_ON = {"peft_version", "runtime_config", "megatron_core", "qalora_group_size", "num_cayley_neumann_terms"}


def apply(edit: Editor) -> None:
    edit.wrap("PeftConfigMixin.from_json_file", read_known_options)


def read_known_options(original: Original, cls: Any, path_json_file: str, **kwargs: Any) -> Any:
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    try:
        options = original(cls, path_json_file, **kwargs)
        if not isinstance(options, dict):
            raise ValueError("it holds no table of options")
    except (ValueError, TypeError) as error:
        took_effect()
        raise ValueError(f"compatshim: {path_json_file} is not an adapter's config: {error}") from error
    config_class = PEFT_TYPE_TO_CONFIG_MAPPING.get(str(options.get("peft_type")))
    if config_class is None and options.get("peft_type"):
        took_effect()
        raise ValueError(refusal(path_json_file, ["peft_type"], options))
    if config_class is None:
        return options
    known = {field.name for field in dataclasses.fields(config_class)}
    if dataclasses.is_dataclass(cls):
        known |= {field.name for field in dataclasses.fields(cls)}
    switched_on = [name for name, value in options.items() if name not in known and not is_off(name, value)]
    if switched_on or (options.keys() - known and versions.holds("peft<0.14")):
        took_effect()
    if switched_on:
        raise ValueError(refusal(path_json_file, switched_on, options))
    return {name: value for name, value in options.items() if name in known}


def is_off(name: str, value: Any) -> bool:
    return name in NEVER_ON or value is None or value is False or value in ({}, []) or (name, value) == ("bias", "none")


def refusal(path: str, names: list[str], options: dict[str, Any]) -> str:
    installed = versions.find("peft")
    running = installed and installed.version
    added = [release for release, listed in ADDED_IN.items() if not set(names).isdisjoint(listed.split())]
    if added and all(any(name in listed.split() for listed in ADDED_IN.values()) for name in names):
        needed = f"peft>={added[-1]}"
    elif options.get("peft_version") not in (None, running):
        needed = f"peft {options['peft_version']}, which saved it"
    else:
        needed = "the peft, or the fork of it, that wrote this option"
    settings = ", ".join(f"{name}={options[name]!r}" for name in names)
    return (
        f"compatshim: {path} sets {settings}, which peft {running} doesn't know, so it would load another model than "
        f"the one that was trained. The adapter needs {needed}. If the key is only a note, remove it from the file."
    )


def reproduce(device: str, folder: Path) -> None:
    import torch
    from peft import PeftModel

    from compatshim.proof import models, oracle

    saved, path = models.with_lora(models.llama()).to(device), folder / "adapter_config.json"
    saved.save_pretrained(folder)
    later = {**json.loads(path.read_text()), "astra_config": None, "qalora_group_size": 16, "peft_version": "9.1.0"}
    path.write_text(text := json.dumps({**later, "added_later": False}))
    loaded, rows = PeftModel.from_pretrained(models.llama().to(device), folder), models.tokens(2).to(device)
    assert torch.equal(loaded(input_ids=rows)[0], saved(input_ids=rows)[0]) and path.read_text() == text
    path.write_text(json.dumps({**later, "added_later": True}))
    with oracle.stopped(str(path), "added_later=True", "peft 9.1.0"):
        PeftModel.from_pretrained(models.llama(), folder)
    if versions.holds("peft<0.14"):
        path.write_text(json.dumps({**later, "lora_bias": True}))
        with oracle.stopped("lora_bias=True", "peft>=0.14"):
            PeftModel.from_pretrained(models.llama(), folder)
