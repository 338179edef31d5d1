"""FSDP builds each module that is on meta by itself, which unties shared weights.

From 1.1 accelerate ties them again, but takes the ties from `_tied_weights_keys`, as literal paths: 1.1 crashes on a
model without it, and every release misses or trips over other ties. A default on nn.Module is no cure: it would hide
the attribute that PeftModel forwards to its base model.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from compatshim.patch import Editor, Original, Patch, announcer, marker

from ._ties import Slot, tied_slots

PATCH = Patch(
    summary="Let FSDP prepare a model without _tied_weights_keys, and keep its ties.",
    kind="silent",
    when=("accelerate>=0.21", "torch>=2.1"),
    module="accelerate.accelerator",
    symptom=("no attribute '_tied_weights_keys'", "the weights came untied"),
    errors=("has no attribute '_tied_weights_keys'",),
    remedy="List the full path of each tied weight in the outermost model's _tied_weights_keys.",
    upstream=("huggingface/accelerate#3154",),
    needs=("torch>=2.4", "accelerate>=1.0", "transformers", "peft"),
    ranks=2,
    harness="fsdp",
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator.prepare_model", prepare_with_ties)
    if edit.has("ensure_weights_retied"):
        edit.wrap("ensure_weights_retied", lambda original, param_init_fn, *_, **__: param_init_fn)


def prepare_with_ties(original: Original, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    ties = tied_slots(model) if plugin is not None and may_be_on_meta(plugin, model) else []
    if plugin is None or not ties:
        return original(accelerator, model, *args, **kwargs)
    if not getattr(model, "_tied_weights_keys", None):
        say("the model's tied weights stay tied while FSDP moves them off the meta device.")
    took_effect()
    users_own = plugin.param_init_fn
    plugin.param_init_fn = keeping_ties(users_own or like_fsdp(accelerator.device), ties)
    try:
        return original(accelerator, model, *args, **kwargs)
    finally:
        plugin.param_init_fn = users_own


def may_be_on_meta(plugin: Any, model: nn.Module) -> bool:
    """On this rank, or on the others."""
    lean = getattr(plugin, "cpu_ram_efficient_loading", False)
    return lean or any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def keeping_ties(initialize: Original, ties: list[list[Slot]]) -> Original:
    waiting = {slot: index for index, slots in enumerate(ties) for slot in slots}
    built: dict[int, nn.Parameter] = {}

    def initialize_and_tie(module: nn.Module) -> Any:
        result = initialize(module)
        for name in list(module._parameters):
            index = waiting.pop((module, name), None)
            if index is not None:
                setattr(module, name, built.setdefault(index, module._parameters[name]))
        if not waiting:
            built.clear()  # FSDP is about to shard these, and the whole tensors must not outlive that
        return result

    return initialize_and_tie


def like_fsdp(device: torch.device) -> Original:
    """What FSDP documents for a module on meta when it is given no param_init_fn."""

    def initialize(module: nn.Module) -> None:
        if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            module.to_empty(device=device, recurse=False)
            with torch.no_grad():
                module.reset_parameters()

    return initialize


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import ties
    from compatshim.proof.oracle import each

    for build in each(ties.untied, ties.Plain):
        ties.check("fsdp1", build, (), device, cpu_ram_efficient_loading=False)
    ties.check("fsdp1", ties.Plain, (0, 1), device)
    ties.check("fsdp1", ties.Plain, (0, 1), device, cpu_ram_efficient_loading=False, sync_module_states=False)
    for build in each(
        ties.Plain, ties.WithPatternKeys, ties.AroundLlama, ties.llama, ties.lora, ties.bert, ties.headless
    ):
        ties.check("fsdp1", build, (1,), device)
    ties.check("fsdp1", ties.Plain, (1,), device, use_orig_params=False)
