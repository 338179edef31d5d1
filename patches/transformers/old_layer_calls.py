"""Decoder layers need `position_embeddings`. From 4.54 they return a bare tensor, and later rename the cache.

A hand-written loop over the layers crashes, or worse: its `past_key_value=` is swallowed, and `outputs[0]` is the
first row of the batch. A call in the old form gets its position embeddings computed, its cache used, and a tuple.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from pathlib import Path
from typing import Any

import torch

from compatshim import callers, era, versions
from compatshim.patch import Editor, Original, Patch, marker

from .._members import compiling
from ._model_code import namespace

PATCH = Patch(
    summary="Call a decoder layer as in transformers 4, and get a tuple.",
    kind="crash",
    when=("transformers>=4.48",),
    module="transformers.modeling_utils",
    symptom=("cannot unpack non-iterable NoneType", "positional arguments"),
    errors=(
        "position_embeddings >> cannot unpack non-iterable NoneType",
        r"DecoderLayer.forward\(\) takes from \d+ to \d+ positional",
    ),
    remedy="Pass position_embeddings=model.rotary_emb(x, position_ids) and the cache by its new name; drop the [0].",
    upstream=("VectorSpaceLab/OmniGen#212",),
    also=("transformers.modeling_layers",),
)

took_effect = marker(__name__)

OLD_ORDER = "hidden_states attention_mask position_ids past_key_value output_attentions use_cache cache_position"
ROTATION = "position_embeddings"
_tables: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def apply(edit: Editor) -> None:
    def adapt_the_layers_in_reach(model: type) -> None:
        for value in (value for base in model.__mro__ for value in list(namespace(base).values())):
            if isinstance(value, type) and issubclass(value, torch.nn.Module) and is_a_rotary_decoder(value):
                edit.wrap_in(value, "__call__", rotate_if_left_out)

    if versions.holds("transformers>=4.54"):
        edit.also(PATCH.also[0], lambda edit: edit.wrap("GradientCheckpointingLayer.__call__", call_in_either_form))
    else:  # the layers have no common base class, and every call that brings its rotation still works
        edit.before_construction("PreTrainedModel", adapt_the_layers_in_reach)


def rotate_if_left_out(original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if compiling() or kwargs.get(ROTATION) is not None or not is_a_rotary_decoder(layer.__class__):
        return original(layer, *args, **kwargs)
    call = {**dict(zip(parameters_of(layer.__class__), args)), **kwargs}
    attention = getattr(layer, "self_attn", None)
    if call.get(ROTATION) is not None or attention is None or hasattr(attention, "rotary_emb"):  # it has its own
        return original(layer, *args, **kwargs)
    took_effect()
    return call_the_old_way(original, layer, call)


def call_in_either_form(original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    rotated = ROTATION in kwargs or any(isinstance(value, tuple) for value in args[1:3])
    if "past_key_value" not in kwargs and ((rotated and not era.is_old()) or compiling()):
        return original(layer, *args, **kwargs)
    if not is_a_rotary_decoder(layer.__class__) or callers.package() == "transformers":
        return original(layer, *args, **kwargs)
    by_position = len(args) > 5 and isinstance(args[4], (bool, type(None))) and not isinstance(args[5], tuple)
    rotated = rotated or any(isinstance(value, tuple) for value in args[5:])
    told_old = "past_key_value" in kwargs and "output_attentions" in kwargs
    in_todays_order = any(isinstance(value, tuple) for value in args[1:3])
    if in_todays_order or (rotated and not (by_position or told_old or era.predates("transformers<4.54"))):
        if "past_key_value" in kwargs:
            took_effect()
            kwargs[cache_name(layer.__class__)] = kwargs.pop("past_key_value")
        return original(layer, *args, **kwargs)
    took_effect()
    return call_the_old_way(original, layer, {**dict(zip([*OLD_ORDER.split(), ROTATION], args)), **kwargs})


def call_the_old_way(original: Original, layer: Any, call: dict[str, Any]) -> tuple[Any, ...]:
    hidden, index = call.pop("hidden_states"), getattr(layer.self_attn, "layer_idx", 0)
    past = next(
        (found for name in ("past_key_value", "past_key_values") if (found := call.pop(name, None)) is not None), None
    )
    in_pairs = isinstance(past, (tuple, list)) or (past is None and call.get("use_cache"))  # as until 4.35
    cache: Any = as_cache(past, index) if in_pairs else past
    seen = 0 if cache is None else cache.get_seq_length(index)
    if call.get("position_ids") is None:
        call["position_ids"] = torch.arange(seen, seen + hidden.shape[1], device=hidden.device)[None]
    if call.get(ROTATION) is None:
        call[ROTATION] = rotary_table(layer).to(hidden.device)(hidden, call["position_ids"])
    if (
        call.get("attention_mask") is not None
        and call["attention_mask"].dim() == 4
        and not getattr(cache, "is_compileable", False)
    ):
        call["attention_mask"] = call["attention_mask"][..., : seen + hidden.shape[1]]
    attentions: list[Any] = []
    asks_for_them = "output_attentions" in parameters_of(layer.__class__)  # or else the attention may not compute them
    wanted = call.get("output_attentions") if asks_for_them else call.pop("output_attentions", False)
    handle = layer.self_attn.register_forward_hook(lambda *seen: attentions.append(seen[2][1])) if wanted else None
    call.pop("padding_mask", None)
    try:
        output = original(layer, hidden, **call, **{cache_name(layer.__class__): cache})
    finally:
        if handle:
            handle.remove()
    present = pair_in(cache, index) if in_pairs and cache.get_seq_length(index) else past
    return (
        output[0] if isinstance(output, tuple) else output,
        *attentions,
        *([present] if call.get("use_cache") else []),
    )


def pair_in(cache: Any, index: int) -> Any:
    return (cache.layers[index].keys, cache.layers[index].values) if hasattr(cache, "layers") else cache[index]


def as_cache(pair: Any, index: int) -> Any:
    from transformers import DynamicCache

    cache = DynamicCache()
    if pair is not None:
        cache.update(*pair, index)
    return cache


@functools.cache
def is_a_rotary_decoder(cls: Any) -> bool:
    if not cls.forward.__module__.startswith("transformers.") or not cls.__name__.endswith("DecoderLayer"):
        return False
    return ROTATION in parameters_of(cls) and rotary_class(cls) is not None


@functools.cache
def parameters_of(cls: type[Any]) -> list[str]:
    return list(inspect.signature(cls.forward).parameters)[1:]


def cache_name(cls: Any) -> str:
    return next(name for name in ("cache", "past_key_values", "past_key_value") if name in parameters_of(cls))


def rotary_class(cls: type) -> Any:
    library_class = next(base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
    return namespace(library_class).get(library_class.__name__.replace("DecoderLayer", "RotaryEmbedding"))


def rotary_table(layer: Any) -> Any:
    """Each layer's attention once had its own."""
    if layer not in _tables:
        _tables[layer] = rotary_class(type(layer))(layer.self_attn.config)
    return _tables[layer]


def reproduce(device: str, folder: Path) -> None:
    from transformers import DynamicCache

    from compatshim.proof import models

    model, rows = models.llama(attn_implementation="eager").model.to(device), models.tokens(3).to(device)
    places, cache = torch.arange(8, device=device)[None], DynamicCache()
    mask = torch.full((8, 8), -1e9, device=device).triu(1).expand(3, 1, 8, 8)
    first, second = model.layers
    needed = {} if PATCH.in_range else {"position_ids": places[:, :5], "past_key_value": cache}  # by transformers 4.47
    hidden, pair = first(model.embed_tokens(rows[:, :5]), attention_mask=mask[..., :5, :], use_cache=True, **needed)
    early, attention, _ = second(hidden, mask[..., :5, :], places[:, :5], cache, True, True, places[0, :5])
    later = {"attention_mask": mask[..., 5:, :], "position_ids": places[:, 5:]}
    hidden = first(model.embed_tokens(rows[:, 5:]), past_key_value=pair, **later)[0]
    later[ROTATION] = model.rotary_emb(hidden, places[:, 5:])
    late = second(hidden, past_key_value=cache, output_attentions=False, **later)[0]
    assert torch.allclose(model.norm(torch.cat([early, late], 1)), model(rows).last_hidden_state, atol=1e-4)
    assert attention.shape == (3, 2, 5, 5)
