"""Under ZeRO-3 a parameter is empty between steps, so a merge adds nothing to nothing and then drops the adapter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from .. import _zero
from ._layers import mergeable_classes

PATCH = Patch(
    summary="Merge a LoRA adapter whose weights ZeRO-3 has partitioned.",
    kind="silent",
    when=("peft>=0.7", "deepspeed"),
    module="peft.tuners.lora.layer",
    symptom="the merged model",
    remedy="Save the adapter, and merge it in a process without DeepSpeed.",
    cost="Under ZeRO-3 only: one gather and one broadcast for each merged layer.",
    needs=("transformers",),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    for name in mergeable_classes(edit):
        edit.wrap(f"{name}.merge", on_whole_weights)
        edit.wrap(f"{name}.unmerge", on_whole_weights)


def on_whole_weights(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(_zero.is_absent, layer.parameters())):
        say("ZeRO-3 has partitioned the weights, so each layer is gathered to merge it.")
    with _zero.whole(layer.parameters(), "merge an adapter", changing=True):
        return original(layer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import adapters, oracle

    for resident_below, safe in oracle.each((0, False), (100, True), (10**6, False)):
        model, twin, _ = adapters.trained_under_zero(
            3, device, zero={"stage3_param_persistence_threshold": resident_below}
        )
        model.merge_adapter()
        model.unmerge_adapter()
        merged, wanted = model.merge_and_unload(safe_merge=safe), oracle.weights(twin.merge_and_unload())
        for _ in range(2):  # the first gather frees what was resident, so the second reads the slices
            assert oracle.distance(oracle.weights(merged), wanted) < 1e-4, "the merged model lacks the adapter"
