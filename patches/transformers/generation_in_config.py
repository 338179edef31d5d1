"""Generation settings on `model.config`, such as `max_length` or `suppress_tokens`, now stop `generate` and the save.

They once went into the generation config at those moments, and do so again. So do those given to `from_pretrained`.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from compatshim import era
from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Take generation settings from model.config, and from from_pretrained's keywords.",
    kind="crash",
    when=("transformers>=5.0",),
    module="transformers.modeling_utils",
    symptom=("modified the pretrained model configuration", "unexpected keyword argument 'max_length'"),
    errors=("modified the pretrained model configuration|generation parameters are set in the model config",),
    remedy="Set them on model.generation_config.",
    upstream=("huggingface/transformers#41695",),
    also=("transformers.generation.utils",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("PreTrainedModel.save_pretrained", hand_them_over)
    edit.wrap("PreTrainedModel.from_pretrained", take_them_as_keywords)
    edit.also(PATCH.also[0], lambda there: there.wrap("GenerationMixin.generate", hand_them_over))


def settings_among(values: dict[str, Any], config_class: Any) -> dict[str, Any]:
    names = importlib.import_module("transformers").GenerationConfig._get_default_generation_params().keys()
    own = {"use_cache", *getattr(config_class, "__dataclass_fields__", ())}
    return {name: value for name, value in values.items() if name in names and name not in own}


def hand_them_over(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """They leave the config only for the call, because the script may read them again."""
    found = settings_among(vars(model.config), type(model.config)) if hasattr(model, "generation_config") else {}
    if not any(value is not None for value in found.values()) or model.generation_config is None:
        return original(model, *args, **kwargs)
    took_effect()
    era.note(f"model.config.{next(iter(found))}", "transformers 4.57")
    for name in found:
        setattr(model.generation_config, name, vars(model.config).pop(name))
    try:
        return original(model, *args, **kwargs)
    finally:
        vars(model.config).update(found)


def take_them_as_keywords(original: Original, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = settings_among(kwargs, cls.config_class) if cls.__module__.startswith("transformers.") else {}
    if not found:
        return original(cls, *args, **kwargs)
    took_effect()
    loaded = original(cls, *args, **{name: value for name, value in kwargs.items() if name not in found})
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    for name, value in found.items() if model.can_generate() else ():
        setattr(model.generation_config, name, value)
    era.note(f"from_pretrained({next(iter(found))}=...)", "transformers 4.57")
    return loaded


def reproduce(device: str, folder: Path) -> None:
    from transformers import AutoModelForCausalLM

    from compatshim.proof import models
    from compatshim.versions import holds

    model, rows = models.llama().to(device), models.tokens(1).to(device)
    model.config.max_length, model.config.suppress_tokens = 11, list(range(1, models.VOCABULARY))
    new_tokens = 11 if holds("transformers>=5.0,<5.3") else 3  # these don't count the prompt in a model's max_length
    assert model.generate(rows)[0, 8:].tolist() == [0] * new_tokens
    model.save_pretrained(folder)
    assert AutoModelForCausalLM.from_pretrained(folder).generation_config.max_length == 11
    assert model.config.max_length == 11 or not PATCH.in_range
    shorter = AutoModelForCausalLM.from_pretrained(folder, max_length=9).to(device)
    assert shorter.generate(rows).shape == (1, 8 + new_tokens - 2)
