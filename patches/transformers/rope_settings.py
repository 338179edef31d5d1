"""transformers 5 folded `rope_theta` and `rope_scaling` into `rope_parameters`.

Assigning `rope_scaling` now wipes the base, and assigning `rope_theta` does nothing; both are merged instead. For old
scripts and model code, an unscaled config again reads as None, and `ROPE_INIT_FUNCTIONS` has its "default".
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from compatshim import callers, era
from compatshim.patch import Editor, Original, Patch, marker
from compatshim.trigger import LIBRARIES

from .._members import compiling
from ._model_code import is_old_config

PATCH = Patch(
    summary="Read and set rope_theta and rope_scaling as in transformers 4.",
    kind="crash",
    when=("transformers>=5.0",),
    module="transformers.configuration_utils",
    symptom=("unsupported operand type(s) for ** or pow()", "KeyError: 'rope_type'"),
    errors=(
        r"rope|[rR]otary >> for \*\* or pow\(\): 'NoneType'",
        r"rope_parameters\[ >> KeyError: 'rope_type'",
        "Config' object has no attribute 'rope_theta'",
        "ROPE_INIT_FUNCTIONS >> KeyError: 'default'",
    ),
    remedy="Change the entries of config.rope_parameters.",
    upstream=("huggingface/transformers#39847",),
    also=("transformers.modeling_rope_utils",),
)

took_effect = marker(__name__)

LAST = "transformers 4.57"
NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def apply(edit: Editor) -> None:
    edit.replace("PreTrainedConfig.rope_scaling", RopeScaling(vars(edit.module.PreTrainedConfig)["rope_scaling"]))
    edit.add("PreTrainedConfig.rope_theta", RopeTheta())
    edit.wrap("PreTrainedConfig.from_dict", take_the_base_as_a_keyword)
    edit.also(PATCH.also[0], lambda there: there.replace("ROPE_INIT_FUNCTIONS", WithDefault(there.module)))


def settled(config: Any) -> dict[str, Any]:
    """The parameters, once the config has put the base into them. Empty if they differ between layers."""
    parameters = vars(config).get("rope_parameters")
    return parameters if isinstance(parameters, dict) and "rope_theta" in parameters else {}


class RopeScaling:
    def __init__(self, present: property) -> None:
        self.present = present

    def __get__(self, config: Any, owner: type) -> Any:
        if config is None or not settled(config) or not (era.is_old() or is_old_config(owner)):
            return self.present.__get__(config, owner)
        if not (is_old_config(owner) if compiling() else callers.package() not in LIBRARIES):
            return settled(config)
        took_effect()
        return None if settled(config).keys() <= {*NOT_SCALING, "rope_type"} else Scaling(settled(config))

    def __set__(self, config: Any, value: Any) -> None:
        base = {name: number for name, number in settled(config).items() if name in NOT_SCALING}
        if base and "rope_theta" not in (value or {}):
            callers.Use(callers.is_script(), probing=False).admit("assignment of rope_scaling", LAST)
            took_effect()
            kind = (value or {}).get("rope_type") or (value or {}).get("type", "default")
            value = {**base, **(value or {}), "rope_type": kind}
        if is_old_config(type(config)) and not base:
            config.rope_parameters = value and dict(value)
        else:
            self.present.__set__(config, value)


class Scaling(dict[str, Any]):
    """The old form. A change to it reaches the config, and a copy of it is a plain dict."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        hidden = (*NOT_SCALING, "rope_type" if "type" in parameters else "")
        super().__init__({name: value for name, value in parameters.items() if name not in hidden})
        self.parameters = parameters

    def __missing__(self, name: str) -> Any:
        return self.parameters["rope_type" if name == "type" else name]

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self.parameters.update({name: value, **({"rope_type": value} if name == "type" else {})})

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class RopeTheta:
    def __get__(self, config: Any, owner: type) -> Any:
        if config is not None and "rope_theta" in vars(config):
            return vars(config)["rope_theta"]
        if config is not None and settled(config) and (compiling() or callers.of_name().admit("rope_theta", LAST)):
            took_effect()
            return settled(config)["rope_theta"]
        raise AttributeError(f"'{owner.__name__}' object has no attribute 'rope_theta'")

    def __set__(self, config: Any, base: float) -> None:
        if settled(config) and (callers.package() != "transformers" or settled(config)["rope_theta"] is None):
            callers.Use(callers.is_script(), probing=False).admit("assignment of rope_theta", LAST)
            if callers.package() != "transformers":
                took_effect()
            settled(config)["rope_theta"] = base
            if "rope_theta" not in vars(config):
                return
        vars(config)["rope_theta"] = base

    def __delete__(self, config: Any) -> None:
        vars(config).pop("rope_theta", None)


def take_the_base_as_a_keyword(original: Original, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    result = original(cls, *args, **kwargs)
    config, unused = result if isinstance(result, tuple) else (result, {})
    if kwargs.get("rope_theta") is not None and settled(config):
        took_effect()
        settled(config)["rope_theta"] = kwargs["rope_theta"]
        unused.pop("rope_theta", None)
    return result


class WithDefault(dict[str, Any]):
    """Not a real entry, which would take the place of each of the library's models' own default."""

    def __init__(self, module: Any) -> None:
        super().__init__(module.ROPE_INIT_FUNCTIONS)
        self.earlier = module.ROPE_INIT_FUNCTIONS

    def __setitem__(self, name: str, function: Any) -> None:
        super().__setitem__(name, function)
        self.earlier[name] = function

    def __missing__(self, name: str) -> Any:
        return unscaled_frequencies if name == "default" else self.earlier[name]


def unscaled_frequencies(config: Any, device: Any = None, seq_len: Any = None, **kwargs: Any) -> tuple[Any, float]:
    took_effect()
    parameters = settled(config) or vars(config)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    turned = int(width * parameters.get("partial_rotary_factor", 1.0))
    exponents = importlib.import_module("torch").arange(0, turned, 2, device=device).float() / turned
    return 1.0 / parameters["rope_theta"] ** exponents, 1.0


def reproduce(device: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, LlamaForCausalLM
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    from compatshim.proof import models, old_models

    def frequencies(config: Any) -> torch.Tensor:
        return LlamaForCausalLM(config).to(device).model.rotary_emb.inv_freq.cpu()

    models.llama(rope_theta=16.0).config.save_pretrained(folder)
    config, plain = AutoConfig.from_pretrained(folder), torch.tensor([1, 1 / 2, 1 / 4, 1 / 8])
    config.rope_scaling = {"type": "linear", "factor": 4.0}
    assert torch.allclose(frequencies(config), plain / 4) and config.rope_scaling == {"type": "linear", "factor": 4.0}
    config.rope_scaling["factor"], config.rope_theta = 2.0, 256.0
    config.save_pretrained(folder / "changed")
    assert torch.allclose(frequencies(AutoConfig.from_pretrained(folder / "changed")), plain**2 / 2)
    unscaled = AutoConfig.from_pretrained(folder, rope_theta=256.0)
    assert unscaled.rope_scaling is None and torch.allclose(frequencies(unscaled), plain**2)
    assert torch.allclose(ROPE_INIT_FUNCTIONS["default"](unscaled)[0], plain**2)
    old_models.OldConfig(rope_scaling={"type": "own", "factor": 2.0}).save_pretrained(folder / "own")
    assert old_models.OldConfig.from_pretrained(folder / "own").rope_scaling == {"type": "own", "factor": 2.0}
