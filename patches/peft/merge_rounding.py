"""Merging into half precision rounds each weight to the nearest value, and a small change rounds back to nothing.

`safe_merge` doesn't help, nor does merging in float32 and casting afterwards. The share that survives is measured
on a sample of each layer, from the change that peft computes anyway.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed
from ._layers import base_of, half_weight, mergeable_classes

PATCH = Patch(
    summary="Warn when a merge into half precision loses much of the adapter.",
    kind="guard",
    when=("peft>=0.5",),
    module="peft.tuners.lora",
    symptom="the user was not told",
    remedy="Keep the adapter unmerged, or merge into float32 weights and keep them so.",
    upstream=("huggingface/peft#1388",),
    cost="Reads up to 65,536 weights of each layer, at each merge.",
)

say = announcer(__name__)
ENOUGH = 0.9
SAMPLE = 1 << 16
current = threading.local()  # .tally, while a merge is under way


class Tally:
    kept: float = 0.0
    wanted: float = 0.0
    dtype: str = ""


def apply(edit: Editor) -> None:
    for name in mergeable_classes(edit):
        edit.wrap(f"{name}.merge", measure_the_layer)
    for name in ("merge_and_unload", "merge_adapter"):
        edit.wrap(f"LoraModel.{name}", measure_the_model)


def measure_the_model(original: Original, *args: Any, **kwargs: Any) -> Any:
    with tallied():
        return original(*args, **kwargs)


@contextlib.contextmanager
def tallied() -> Iterator[Tally]:
    """The outermost merge reports, so that the share is the whole model's."""
    if getattr(current, "tally", None) is not None:
        yield current.tally
        return
    current.tally = tally = Tally()
    try:
        yield tally
    finally:
        current.tally = None
    if tally.wanted > 0 and tally.kept < ENOUGH * tally.wanted:
        say(
            f"merging into {tally.dtype} kept only {tally.kept / tally.wanted:.0%} of the adapter's change. "
            "Keep the adapter unmerged, merge into float32 weights and keep them so, or set "
            "COMPATSHIM_ENABLE=peft.stochastic_merge to keep the change at the price of noise.",
            topic="lossy",
            advice=True,
        )


def measure_the_layer(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    weight = half_weight(layer)
    if weight is None or weight.numel() == 0:
        return original(layer, *args, **kwargs)
    before, changes, compute_change = sample(weight), {}, layer.get_delta_weight

    def record_change(adapter: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        change = compute_change(adapter, *args, **kwargs)
        if change.shape == weight.shape:
            changes[adapter] = sample(change).to(before.device)
        return change

    with tallied() as tally:
        with shadowed(layer, "get_delta_weight", record_change):
            result = original(layer, *args, **kwargs)
        if changes:
            wanted, got = torch.stack([*changes.values()]).sum(0), sample(base_of(layer).weight) - before
            scale = weight.numel() / before.numel()
            tally.kept += scale * float((got * wanted).sum())
            tally.wanted += scale * float((wanted * wanted).sum())
            tally.dtype = str(weight.dtype).removeprefix("torch.")
    return result


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced rows."""
    return tensor.detach()[:: -(-tensor.numel() // SAMPLE)].to(torch.float32, copy=True)


def reproduce(device: str, folder: Path) -> None:
    import io

    from compatshim.proof.merging import LightlyTrained
    from compatshim.proof.oracle import told

    well_trained = LightlyTrained(torch.nn.Linear(1024, 64), device, torch.bfloat16, step=1e-2)
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        well_trained.model.merge_and_unload()
    assert well_trained.kept() > 0.99 and "kept" not in stderr.getvalue(), "a sound merge drew a warning"

    light = LightlyTrained(torch.nn.Linear(1024, 64), device, torch.bfloat16, step=1e-4)
    rounded = (light.before.double() + light.change).bfloat16().double() - light.before.double()
    share = float((rounded * light.change).sum() / light.change.square().sum())
    with told(f"kept only {share:.0%}", "unmerged", "float32", "peft.stochastic_merge"):
        light.model.merge_and_unload()
    assert abs(light.kept() - share) < 1e-3, "the warning changed the merge"
