"""For `cpu_ram_efficient_loading`, FSDP2's prepare moves the model to meta and back, and each move unties its weights.

After each it calls the model's `tie_weights()`, if there is one. So the model is lent one that knows every tie.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed
from ._ties import tied_slots

PATCH = Patch(
    summary="Keep tied weights tied under FSDP2 with cpu_ram_efficient_loading.",
    kind="silent",
    when=("accelerate>=1.7", "torch>=2.6"),
    module="accelerate.utils.fsdp_utils",
    symptom="the weights came untied",
    remedy="Give the outermost model a tie_weights() method that makes every tie.",
    needs=("accelerate>=1.6", "torch>=2.6", "transformers", "peft"),
    ranks=2,
    harness="fsdp",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("fsdp2_prepare_model", prepare_with_ties)


def prepare_with_ties(original: Original, accelerator: Any, model: nn.Module) -> Any:
    if not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        return original(accelerator, model)
    ties, models_own = tied_slots(model), getattr(model, "tie_weights", lambda: None)
    names = {module: set(module._parameters) for module in model.modules()}

    def tie_weights() -> None:
        models_own()
        for module, known in names.items():
            for name in module._parameters.keys() - known:  # such as a weight on the Identity that replaced a head
                delattr(module, name)
        for (first, first_name), *others in ties:
            for module, name in others:
                if getattr(module, name) is not getattr(first, first_name):
                    say("the model's tied weights stay tied while FSDP2 moves them through the meta device.")
                    setattr(module, name, getattr(first, first_name))

    with shadowed(model, "tie_weights", tie_weights):
        return original(accelerator, model)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import ties
    from compatshim.proof.oracle import each
    from compatshim.versions import holds

    starts = [(), (1,)] if holds("accelerate>=1.7") else [()]  # 1.6 can't start a rank on meta
    for build in each(ties.Plain, ties.AroundLlama, ties.llama, ties.lora, ties.bert, ties.headless):
        for on_meta in each(*starts):
            ties.check("fsdp2", build, on_meta, device)
