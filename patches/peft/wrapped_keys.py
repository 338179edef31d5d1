"""peft matches an adapter's tensors to the model by name, and ignores those that don't match.

A state dict from DDP or torch.compile has `module.` or `_orig_mod.` in its names, and one that has been through
`get_peft_model_state_dict` has lost the adapter's name. Either way the file is empty, or loads as nothing.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

from ._layers import active_adapters

PATCH = Patch(
    summary="Save and load an adapter whose keys come from DDP or torch.compile, or were filtered twice.",
    kind="silent",
    when=("peft>=0.5",),
    module="peft.utils.save_and_load",
    symptom=("is not the adapter that was trained", "would hold no weights"),
    remedy="Call save_pretrained on the unwrapped model, without a state_dict.",
    upstream=("huggingface/peft#286",),
    needs=("transformers", "torch>=2.0"),
    ranks=1,
)

say = announcer(__name__)
COMPILED = re.compile(r"(?<![^.])_orig_mod(\.|$)")
HIDDEN_BY_STATE_DICT = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module)(\.|$)")


def apply(edit: Editor) -> None:
    edit.wrap("get_peft_model_state_dict", save_with_plain_names)
    edit.wrap("set_peft_model_state_dict", load_with_the_models_names)


def save_with_plain_names(
    original: Original, model: Any, state_dict: Any = None, adapter_name: str = "default", *args: Any, **kwargs: Any
) -> Any:
    if state_dict is None and "state_dict" in vars(model):  # many 2023 scripts replace it with a filtered one
        state_dict = model.state_dict()
    if state_dict:
        state_dict = renamed(state_dict, speller(model))
        if adapter_name in active_adapters(model):
            full_names = names_with_the_adapter(model, adapter_name)
            state_dict = renamed(state_dict, lambda key: full_names.get(key, key))
    return renamed(original(model, state_dict, adapter_name, *args, **kwargs), lambda key: COMPILED.sub("", key))


def load_with_the_models_names(
    original: Original, model: Any, peft_model_state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(model, renamed(peft_model_state_dict, speller(model)), *args, **kwargs)


def renamed(state: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """`state` itself if no name changes, or if two would become one."""
    result = {rename(key): value for key, value in state.items()}
    if result.keys() == state.keys() or len(result) < len(state):
        return state
    old, new = next((old, new) for old, new in zip(state, result) if old != new)
    say(f"the adapter's keys were matched to the model, such as {old} to {new}.", topic="renamed")
    return result


def speller(model: torch.nn.Module) -> Callable[[str], str]:
    """A function that gives any key the wrappers' names that `model` has, and no others."""
    actual = [HIDDEN_BY_STATE_DICT.sub("", name).rstrip(".") for name, _ in model.named_modules(remove_duplicate=False)]
    by_plain_name = {COMPILED.sub("", name).rstrip("."): name for name in actual}  # a wrapper's content comes after it

    def spell(key: str) -> str:
        parts = COMPILED.sub("", key).split(".")
        while parts[0] == "module" and "module" not in by_plain_name:
            del parts[0]
        for length in range(len(parts) - 1, 0, -1):
            if (path := ".".join(parts[:length])) in by_plain_name:
                return ".".join([by_plain_name[path], *parts[length:]])
        return key

    return spell


def names_with_the_adapter(model: torch.nn.Module, adapter: str) -> dict[str, str]:
    """Each of the adapter's parameters, by the name that it has in a saved file."""
    names = {HIDDEN_BY_STATE_DICT.sub("", name) for name, _ in model.named_parameters(remove_duplicate=False)}
    marker = re.compile(
        rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=(\.[^.]+)?$)|\.modules_to_save\.{re.escape(adapter)}(?=\.)"
    )
    return {saved: name for name in names if (saved := marker.sub("", name)) not in names}


def reproduce(device: str, folder: Path) -> None:
    from peft import get_peft_model_state_dict
    from safetensors.torch import load_file, save_file

    from compatshim.proof import adapters, models, oracle

    torch._dynamo.config.disable = True  # the fault is in the names, so nothing needs to be traced
    for lora in oracle.each({}, adapters.WITH_HEAD):
        model = models.with_lora(models.llama(), **lora).to(device)
        oracle.plain_loop(model, [models.tokens(2).to(device)], models.causal_loss)
        wanted, parallel = adapters.logits(model), torch.nn.parallel.DistributedDataParallel(model)
        for source in (parallel, torch.compile(model), torch.compile(parallel)):
            model.save_pretrained(str(folder), safe_serialization=True, state_dict=source.state_dict())
            adapters.assert_holds(folder, wanted)
        model.save_pretrained(str(folder), safe_serialization=True, state_dict=get_peft_model_state_dict(model))
        adapters.assert_holds(folder, wanted)
        adapters.assert_holds(folder, wanted, base=torch.compile(models.llama()))

        file = folder / "adapter_model.safetensors"  # as it was written without the patch
        save_file({f"module.{key}": value.clone() for key, value in load_file(file).items()}, file)
        adapters.assert_holds(folder, wanted)

        unfiltered = model.state_dict()
        model.state_dict = lambda model=model, state=unfiltered: get_peft_model_state_dict(model, state)
        model.save_pretrained(str(folder), safe_serialization=True)
        adapters.assert_holds(folder, wanted)

    models.with_lora(torch.compile(models.llama())).save_pretrained(str(folder), safe_serialization=True)
    assert not any("_orig_mod" in key for key in load_file(file)), "the file loads only into a compiled model"
    adapters.assert_holds(folder, adapters.logits(models.with_lora(models.llama())))
