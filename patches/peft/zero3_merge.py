"""Under ZeRO-3 a parameter is empty between steps, so a merge adds nothing to nothing and then drops the adapter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.editor import with_subclasses
from compatshim.patch import Editor, Original, Patch, announcer

from .. import _zero

PATCH = Patch(
    summary="Merge an adapter whose weights ZeRO-3 has partitioned.",
    kind="silent",
    when=("peft>=0.5", "deepspeed"),
    module="peft",
    symptom="the merged model",
    remedy="Save the adapter, and merge it in a process without DeepSpeed.",
    upstream=("huggingface/peft#1267", "huggingface/peft#297"),
    cost="Under ZeRO-3 only: one gather and one broadcast for each merged layer.",
    also=("deepspeed",),
    needs=("transformers",),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.also("deepspeed", lambda _: wrap_every_layer(edit))  # there are many, and most jobs never import it


def wrap_every_layer(edit: Editor) -> None:
    for cls in with_subclasses(edit.module.tuners.tuners_utils.BaseTunerLayer):
        for method in {"merge", "unmerge"} & vars(cls).keys():
            path = f"{cls.__module__.removeprefix('peft.')}.{cls.__qualname__}.{method}"
            if edit.has(path):  # the script's own classes are not reachable from here
                edit.wrap(path, on_whole_weights)


def on_whole_weights(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(_zero.is_absent, layer.parameters())):
        say("ZeRO-3 has partitioned the weights, so each layer is gathered to merge it.")
    with _zero.whole(layer.parameters(), "merge an adapter", changing=True):
        return original(layer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from peft import IA3Config, get_peft_model

    from compatshim.proof import adapters, models, oracle
    from compatshim.proof.setups import engine_for
    from compatshim.versions import holds

    for resident_below, safe in oracle.each((0, False), (100, True), (10**6, False)):
        model, twin, _ = adapters.trained_under_zero(
            3, device, zero={"stage3_param_persistence_threshold": resident_below}
        )
        model.merge_adapter()
        model.unmerge_adapter()
        options = {"safe_merge": safe} if holds("peft>=0.6") else {}
        merged, wanted = model.merge_and_unload(**options), oracle.weights(twin.merge_and_unload())
        for _ in range(2):  # the first gather frees what was resident, so the second reads the slices
            assert oracle.distance(oracle.weights(merged), wanted) < 1e-4, "the merged model lacks the adapter"

    scaling = {"target_modules": ["v_proj"], "feedforward_modules": [], "init_ia3_weights": False}
    model, twin = (get_peft_model(models.llama(), IA3Config(**scaling)) for _ in range(2))
    engine_for(model, 3)
    gap = oracle.distance(oracle.weights(model.merge_and_unload()), oracle.weights(twin.merge_and_unload()))
    assert gap < 1e-4, "the merged model lacks the IA3 adapter"
