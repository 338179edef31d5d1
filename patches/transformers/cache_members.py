"""A `Cache` has lost `key_cache`, `seen_tokens`, `get_usable_length`, indexing, and the conversions to and from tuples.

`get_max_length()` now gives -1 for no limit, where it gave None, and old model code then cuts its mask to nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from compatshim import callers, era
from compatshim.patch import Editor, Original, Patch, marker
from compatshim.trigger import LIBRARIES

from .._members import compiling, restore_members
from ._model_code import takes

PATCH = Patch(
    summary="Give caches back their transformers 4 interface.",
    kind="crash",
    when=("transformers>=4.49",),
    module="transformers.cache_utils",
    symptom="has no attribute",
    errors=(
        "Cache' (object )?has no attribute '(_?seen_tokens|get_usable_length|get_max_length|get_max_cache_shape|"
        "(from|to)_legacy_cache|(key|value)_cache)'|'DynamicCache' object is not subscriptable",
    ),
    remedy="Use cache.layers, get_seq_length() and DynamicCache(pairs).",
    upstream=("huggingface/transformers#39106", "huggingface/transformers#48492"),
)

took_effect = marker(__name__)

FOR_OLD_CODE = "_for_old_model_code"  # set on a cache by transformers.custom_generation


def apply(edit: Editor) -> None:
    if not edit.has("DynamicLayer"):  # until 4.53, this is all that is gone
        restore_members(
            edit, "Cache", "transformers 4.48", {"get_max_length": lambda cache: cache.get_max_cache_shape()}
        )
        return
    seen = property(lambda cache: cache.get_seq_length())
    states = {f"{kind}_cache": property(functools.partial(States, kind=f"{kind}s")) for kind in ("key", "value")}
    lengths = {"seen_tokens": seen, "_seen_tokens": seen, "get_usable_length": get_usable_length}
    restore_members(edit, "Cache", "transformers 4.53", lengths)
    restore_members(edit, "Cache", "transformers 4.55", states)
    legacy = {"from_legacy_cache": classmethod(from_legacy_cache), "to_legacy_cache": to_legacy_cache}
    restore_members(edit, "Cache", "transformers 4.57", {**legacy, "get_max_cache_shape": lambda cache: None})
    if edit.has("Cache.get_max_length"):
        edit.wrap("Cache.get_max_length", none_for_no_limit)
    else:
        restore_members(edit, "Cache", "transformers 4.48", {"get_max_length": limit_of})
    if not edit.has("Cache.__getitem__"):
        edit.add("Cache.__getitem__", pair_of_a_layer)
        edit.wrap("DynamicCache.__iter__", pairs_for_old_code)
        edit.wrap("DynamicCache.crop", crop_to_a_length)


class States(Sequence[Any]):
    """The keys or values of each layer. Assigning to one changes the cache."""

    def __init__(self, cache: Any, kind: str) -> None:
        self.layers, self.kind = filled(cache), kind

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: Any) -> Any:
        return [getattr(layer, self.kind) for layer in self.layers][index]

    def __setitem__(self, index: int, states: Any) -> None:
        setattr(self.layers[index], self.kind, states)


def filled(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]


def get_usable_length(cache: Any, new_seq_length: int, layer_idx: int = 0) -> Any:
    limit, length = limit_of(cache), cache.get_seq_length(layer_idx)
    return length if limit is None else min(length, limit - new_seq_length)


def limit_of(cache: Any) -> int | None:
    return min((layer.max_cache_len for layer in cache.layers if hasattr(layer, "max_cache_len")), default=None)


def from_legacy_cache(cls: Any, past_key_values: Any = None, num_hidden_layers: Any = None) -> Any:
    if cls.__name__ == "EncoderDecoderCache":
        return cls(past_key_values or ())
    cache = cls()
    vars(cache)[FOR_OLD_CODE] = True
    for layer, (keys, values, *_) in enumerate(past_key_values or ()):
        cache.update(keys, values, layer)
    return cache


def to_legacy_cache(cache: Any) -> tuple[Any, ...]:
    if hasattr(cache, "cross_attention_cache"):
        halves = zip(*map(to_legacy_cache, (cache.self_attention_cache, cache.cross_attention_cache)))
        return tuple(own + cross for own, cross in halves)
    return tuple((layer.keys, layer.values) for layer in filled(cache))


def pair_of_a_layer(cache: Any, layer: Any) -> Any:
    took_effect()
    return to_legacy_cache(cache)[layer]


def asked_by_old_code(cache: Any) -> bool:
    asked = (FOR_OLD_CODE in vars(cache) or era.is_old()) and not compiling() and callers.package() not in LIBRARIES
    if asked:
        took_effect()
    return asked


def none_for_no_limit(original: Original, cache: Any, *args: Any, **kwargs: Any) -> Any:
    return limit_of(cache) if asked_by_old_code(cache) else original(cache, *args, **kwargs)


def pairs_for_old_code(original: Original, cache: Any) -> Iterator[Any]:
    return iter(to_legacy_cache(cache) if asked_by_old_code(cache) else original(cache))


def crop_to_a_length(original: Original, cache: Any, *args: Any, **kwargs: Any) -> None:
    (length,) = (*args, *kwargs.values())
    original(cache, min(length - cache.get_seq_length(), 0) if length > 0 and asked_by_old_code(cache) else length)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from transformers import DynamicCache

    from compatshim.proof import models

    model, rows = models.llama().to(device), models.tokens(2).to(device)
    name = "past_key_values" if takes(model.forward, "past_key_values") else "cache"
    cache = model(rows[:, :6], use_cache=True, **{name: DynamicCache()}).past_key_values
    assert cache.seen_tokens == cache.get_usable_length(1) == cache.key_cache[1].shape[2] == cache[0][1].shape[2] == 6
    cache.value_cache[0] = doubled = cache.value_cache[0] * 2
    assert cache[0][1] is doubled
    cache.value_cache[0] = doubled / 2
    cache.crop(5)
    again = DynamicCache.from_legacy_cache(tuple((keys, values) for keys, values in cache))
    assert again.get_max_length() is None and len(again.to_legacy_cache()) == 2
    assert torch.allclose(model(rows[:, 5:], past_key_values=again).logits, model(rows).logits[:, 5:], atol=1e-4)
