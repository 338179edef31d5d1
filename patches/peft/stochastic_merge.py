"""Rounds each merged weight up or down at random, with odds that make the result right on average.

A change that is too small for half precision then survives the merge, with noise that may exceed it. The noise is
seeded, so every rank and every run gets the same weights, and unmerging with the same noise undoes the merge.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

from .. import _zero
from ._layers import half_weight, mergeable_classes

PATCH = Patch(
    summary="Keep a small adapter's change in a half-precision merge, by stochastic rounding.",
    kind="opt-in",
    when=("peft>=0.5",),
    module="peft.tuners.lora",
    symptom="the merge kept",
    remedy="Keep the adapter unmerged, or merge into float32 weights and keep them so.",
    upstream=("huggingface/peft#1388",),
    cost="Rounding noise of up to one half-precision step on each weight, and a float32 copy of one layer at a time.",
)

say = announcer(__name__)
SEED = 0x6D2B79F5  # not one that scripts use: noise that follows the weights' own random numbers would be biased
CHUNK = 1 << 22  # bounds the temporaries


def apply(edit: Editor) -> None:
    for name in mergeable_classes(edit):
        edit.wrap(f"{name}.merge", lambda *args, **kwargs: in_float32(False, *args, **kwargs))
        edit.wrap(f"{name}.unmerge", lambda *args, **kwargs: in_float32(True, *args, **kwargs))


def in_float32(undoing: bool, original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    weight = half_weight(layer)
    if weight is None:
        return original(layer, *args, **kwargs)
    say("merging with stochastic rounding.")
    with _zero.whole(layer.parameters(), "merge an adapter", changing=True):
        storage = weight.data  # tied modules and DeepSpeed's buffers share it
        weight.data = storage.float()
        try:
            result = original(layer, *args, **kwargs)
            storage.copy_(rounded(weight.data, storage.dtype, undoing))
        finally:
            weight.data = storage
    return result


def rounded(exact: torch.Tensor, dtype: torch.dtype, undoing: bool) -> torch.Tensor:
    generator = torch.Generator(exact.device).manual_seed(SEED)
    result = exact.to(dtype).contiguous()
    for values, nearest in zip(exact.reshape(-1).split(CHUNK), result.view(-1).split(CHUNK)):
        # The next value on the far side of `values`: in either sign, a larger magnitude is the next integer.
        outward = (values.abs() - nearest.float().abs()).sign().nan_to_num().to(torch.int16)
        other = (nearest.view(torch.int16) + outward).view(dtype).float()
        low, high = torch.minimum(nearest.float(), other), torch.maximum(nearest.float(), other)
        noise = torch.rand(values.shape, generator=generator, device=values.device)
        chosen = torch.where((values - low) / (high - low) > (noise if undoing else 1 - noise), high, low)
        nearest.copy_(torch.where(chosen.isfinite() & nearest.isfinite(), chosen.to(dtype), nearest))
    return result


def reproduce(device: str, folder: Path) -> None:
    from torch import nn

    from compatshim.proof.merging import LightlyTrained
    from compatshim.proof.oracle import each
    from compatshim.versions import holds

    for layer, dtype, step, safe in each(
        (nn.Linear(2048, 128), torch.bfloat16, 1e-4, False),
        (nn.Linear(2048, 128), torch.float16, 1e-5, True),
        (nn.Embedding(2048, 128), torch.bfloat16, 1e-4, False),
        (nn.Conv2d(256, 128, 3), torch.bfloat16, 1e-4, not holds("peft==0.7.*")),  # whose own safe merge raises
    ):
        light, generator = LightlyTrained(layer, device, dtype, step), torch.get_rng_state()
        for _ in range(3):  # as when an online trainer syncs its weights at every step
            light.model.merge_adapter()
            assert abs(light.kept() - 1) < 0.05, f"the merge kept {light.kept():.0%} of the adapter"
            light.model.unmerge_adapter()
            assert abs(light.kept()) < 0.05, f"unmerging left {light.kept():.0%} of the adapter in the weights"
        assert torch.equal(generator, torch.get_rng_state()), "the merge used the script's random numbers"
        light.model.merge_and_unload(**({"safe_merge": safe} if holds("peft>=0.6") else {}))
        assert abs(light.kept() - 1) < 0.05 and light.weight.dtype == dtype, f"the merge kept {light.kept():.0%}"
        if holds("peft>=0.7"):  # before, unloading builds new layers, which draw numbers
            assert torch.equal(generator, torch.get_rng_state()), "the last merge used the script's random numbers"
