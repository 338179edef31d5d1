"""For `cpu_ram_efficient_loading`, FSDP2's prepare moves the model to meta and back, and each move unties its weights.

After each it calls the model's `tie_weights()`, if there is one. So the model is lent one that knows every tie.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from compatshim.patch import Editor, Original, Patch, announcer

from ._ties import tied_slots

PATCH = Patch(
    summary="Keep tied weights tied under FSDP2 with cpu_ram_efficient_loading.",
    kind="silent",
    when=("accelerate>=1.6", "torch>=2.6"),
    module="accelerate.utils.fsdp_utils",
    symptom="the weights came untied",
    remedy="Give the outermost model a tie_weights() method that makes every tie.",
    needs=("transformers", "peft"),
    ranks=2,
    harness="fsdp",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("fsdp2_prepare_model", prepare_with_ties)


def prepare_with_ties(original: Original, accelerator: Any, model: nn.Module) -> Any:
    ties = tied_slots(model) if accelerator.state.fsdp_plugin.cpu_ram_efficient_loading else []
    if not ties:
        return original(accelerator, model)
    models_own, own_attribute = getattr(model, "tie_weights", None), vars(model).get("tie_weights")

    def tie_weights() -> None:
        if models_own is not None:
            models_own()
        for (first, first_name), *others in ties:
            for module, name in others:
                if getattr(module, name) is not getattr(first, first_name):
                    say("the model's tied weights stay tied while FSDP2 moves them through the meta device.")
                    setattr(module, name, getattr(first, first_name))

    vars(model)["tie_weights"] = tie_weights
    try:
        return original(accelerator, model)
    finally:
        del vars(model)["tie_weights"]
        if own_attribute is not None:
            vars(model)["tie_weights"] = own_attribute


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import ties
    from compatshim.proof.oracle import each

    for build in each(ties.Plain, ties.AroundLlama, ties.llama, ties.lora, ties.bert):
        for on_meta in each((), (1,)):
            ties.check("fsdp2", build, on_meta, device)
