"""An FSDP unit owns its parameters alone, yet a wrapping policy may put two tied modules in different units.

BERT's own default does: its embeddings form a unit and its decoder doesn't. Depending on the settings the run then
crashes or trains two separate copies. Such modules are left to the nearest unit that holds both.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed
from ._ties import tied_slots

PATCH = Patch(
    summary="Keep tied modules in one FSDP unit.",
    kind="silent",
    when=("accelerate>=0.21", "torch>=2.1"),
    module="accelerate.utils.fsdp_utils",
    also=("accelerate.accelerator",),
    symptom="the weights differ",
    remedy="Use a wrapping policy that wraps no module whose weight is tied to one outside it.",
    upstream=("huggingface/accelerate#4171",),
    cost="The modules concerned are gathered with their enclosing unit, so they stay whole for longer.",
    needs=("torch>=2.4", "accelerate>=1.0", "transformers"),
    ranks=2,
    harness="fsdp",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.also("accelerate.accelerator", lambda there: there.wrap("Accelerator.prepare_model", prepare_with_whole_ties))
    if edit.has("fsdp2_prepare_model"):
        edit.wrap("fsdp2_prepare_model", shard_with_whole_ties)


def prepare_with_whole_ties(original: Original, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    ties = owners_of_ties(model) if plugin is not None else []
    if plugin is None or not ties:
        return original(accelerator, model, *args, **kwargs)
    choose_policy, chosen = plugin.set_auto_wrap_policy, [plugin.auto_wrap_policy]

    def choose_and_narrow(model: nn.Module) -> None:
        choose_policy(model)
        chosen[0] = plugin.auto_wrap_policy
        plugin.auto_wrap_policy = narrowed(chosen[0], ties)

    try:
        with shadowed(plugin, "set_auto_wrap_policy", choose_and_narrow):
            return original(accelerator, model, *args, **kwargs)
    finally:
        plugin.auto_wrap_policy = chosen[0]


def narrowed(policy: Any, ties: list[set[nn.Module]]) -> Any:
    def wraps(module: nn.Module, recurse: bool, **kwargs: Any) -> bool:
        return bool(policy(module=module, recurse=recurse, **kwargs)) and (recurse or may_be_a_unit([module], ties))

    return wraps if callable(policy) and not hasattr(policy, "_run_policy") else policy


def shard_with_whole_ties(original: Original, accelerator: Any, model: nn.Module) -> Any:
    """Under FSDP2, accelerate also makes units that the policy didn't ask for, so each one is checked as it is made."""
    from torch.distributed import fsdp

    ties, fully_shard = owners_of_ties(model), fsdp.fully_shard
    if not ties:
        return original(accelerator, model)

    def shard_unless_split(modules: Any, **options: Any) -> Any:
        unit = modules if isinstance(modules, list) else [modules]
        return fully_shard(modules, **options) if may_be_a_unit(unit, ties) else modules

    with shadowed(fsdp, "fully_shard", shard_unless_split):
        return original(accelerator, model)


def owners_of_ties(model: nn.Module) -> list[set[nn.Module]]:
    return [{module for module, _ in slots} for slots in tied_slots(model)]


def may_be_a_unit(unit: list[nn.Module], ties: list[set[nn.Module]]) -> bool:
    inside = {module for root in unit for module in root.modules()}
    splits = any(tie & inside and tie - inside for tie in ties)
    if splits:
        say(
            f"{type(unit[-1]).__name__} shares a weight with another module, so it gets no FSDP unit of its own.",
            topic="split",
        )
    return not splits


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import ties
    from compatshim.proof.oracle import each
    from compatshim.proof.setups import Setup

    by_size = {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 50}
    by_class = {
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "transformer_cls_names_to_wrap": ["BertEmbeddings", "BertLayer"],
    }
    ties.check("fsdp1", ties.Plain, (), device, use_orig_params=False, cpu_ram_efficient_loading=False, **by_size)
    for mode in each("fsdp1", "fsdp2"):
        if Setup(mode).available:
            ties.check(mode, ties.Plain, (), device, cpu_ram_efficient_loading=False, **by_size)
            ties.check(mode, ties.bert, (1,), device, **by_class)
