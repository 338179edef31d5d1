"""Under DeepSpeed, transformers 4.37 saves no frozen weights with an adapter, and then demands them on resume.

They are taken from the model as it was built. Every trainable weight is still demanded.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed

PATCH = Patch(
    summary="Resume an adapter under DeepSpeed on transformers 4.37.",
    kind="crash",
    when=("transformers==4.37.*", "deepspeed>=0.10", "peft"),
    module="transformers.integrations.deepspeed",
    symptom="Missing key(s) in state_dict",
    errors=("deepspeed/runtime/engine.py >> in loading state_dict ... Missing key",),
    remedy="Upgrade to transformers 4.38 or later.",
    upstream=("huggingface/transformers#28746", "huggingface/peft#1395"),
    needs=("accelerate",),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("deepspeed_load_checkpoint", keep_the_frozen)


def keep_the_frozen(original: Original, deepspeed_engine: Any, *args: Any, **kwargs: Any) -> Any:
    model = deepspeed_engine.module
    if not hasattr(model, "active_peft_config"):
        return original(deepspeed_engine, *args, **kwargs)
    load = model.load_state_dict

    def load_with_the_frozen(state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        frozen = {name: p.data for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
        if frozen.keys() - state_dict.keys():
            took_effect()
        return load({**frozen, **state_dict}, *args, **kwargs)

    with shadowed(model, "load_state_dict", load_with_the_frozen):
        return original(deepspeed_engine, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    for kind in ("zero2", "zero3"):
        losses = workloads.run(kind, device, folder)
        whole, resumed = losses[workloads.SAVED_AT : workloads.STEPS], losses[workloads.STEPS : -2]
        assert workloads.same(resumed, whole), f"the resumed losses are {resumed}, not {whole}"
