"""`generate` no longer speaks the language of a model's own `prepare_inputs_for_generation` from transformers 4.

It hands over a `Cache` where the model expects None and then its own tuples, under another name, with uncut positions
and no mask or `cache_position`. A model that doesn't inherit from `GenerationMixin` has no `generate` at all.
"""

from __future__ import annotations

import importlib
import inspect
from pathlib import Path
from typing import Any

import torch

from compatshim import versions
from compatshim.patch import Editor, Original, Patch, marker

from ._model_code import namespace, own_classes, own_method, takes, takes_any_keyword

PATCH = Patch(
    summary="Generate with model code for transformers 4, whichever cache it uses.",
    kind="crash",
    when=("transformers>=4.52",),
    module="transformers.modeling_utils",
    symptom="has no attribute 'generate'",
    errors=("(Model|LM)' object has no attribute 'generate'",),
    remedy="Inherit from GenerationMixin, drop the override of prepare_inputs_for_generation, and use a Cache.",
    upstream=("huggingface/transformers#37173", "huggingface/transformers#44130"),
    also=("transformers.generation.utils",),
)

took_effect = marker(__name__)

PREPARE, OLD_NAME = "prepare_inputs_for_generation", "past_key_values"
NEW_ARGUMENTS = ("next_sequence_length", "is_first_iteration", "cache_position", "logits_to_keep")


def apply(edit: Editor) -> None:
    def adapt(cls: type) -> None:
        if has_an_old_override(cls):
            edit.wrap_in(defining(cls, PREPARE), PREPARE, prepare_the_old_way)
        if own_method(cls, "_reorder_cache") is not None and (has_an_old_override(cls) or has_an_old_forward(cls)):
            edit.wrap_in(defining(cls, "_reorder_cache"), "_reorder_cache", reorder_only_tuples)

    edit.before_construction("PreTrainedModel", inherit_generate)
    if versions.holds("transformers>=4.54"):  # until then, generate itself is as it was
        edit.before_construction("PreTrainedModel", adapt)
        edit.also(PATCH.also[0], restore_the_protocol)


def inherit_generate(cls: type) -> None:
    if has_an_old_override(cls):
        mixin, own = importlib.import_module("transformers.generation.utils").GenerationMixin, defining(cls, PREPARE)
        if not issubclass(cls, mixin):
            took_effect()
            own.__bases__ = (*own.__bases__, mixin)


def defining(cls: type, method: str) -> type:
    return next(own for own in own_classes(cls) if method in vars(own))


def restore_the_protocol(edit: Editor) -> None:
    edit.wrap("GenerationMixin._prepare_cache_for_generation", start_with_the_cache_it_knows)
    edit.wrap("GenerationMixin._update_model_kwargs_for_generation", carry_its_cache)
    edit.wrap(f"GenerationMixin.{PREPARE}", name_the_cache_as_forward_does)


def has_an_old_override(cls: type) -> bool:
    method = own_method(cls, PREPARE)
    if not inspect.isfunction(method):
        return False
    literals = inspect.unwrap(method).__code__.co_consts
    if any(takes(method, new) or new in literals for new in ("cache", *NEW_ARGUMENTS[:2])):
        return False
    return takes(method, OLD_NAME) or not calls_its_parent(method)


def calls_its_parent(method: Any) -> bool:
    return "super" in inspect.unwrap(method).__code__.co_names


def knows_only_tuples(cls: type) -> bool:
    if any(base.__module__.startswith("transformers.models.") for base in cls.__mro__):
        return False
    mentions_a_class = any(name.endswith("Cache") for own in own_classes(cls) for name in namespace(own))
    return has_an_old_forward(cls) and not getattr(cls, "_supports_cache_class", mentions_a_class)


def reorder_only_tuples(original: Original, *args: Any) -> Any:
    """generate once left a Cache to reorder itself, so the model's method would turn it into tuples."""
    cache, beams = args[-2:]
    if type(cache).__name__ not in ("DynamicCache", "EncoderDecoderCache"):
        return original(*args)
    cache.reorder_cache(beams)
    return cache


def has_an_old_forward(cls: type) -> bool:
    forward = own_method(cls, "forward")
    return forward is not None and takes(forward, OLD_NAME) and not takes(forward, "cache")


def cache_name() -> str:
    mixin = importlib.import_module("transformers.generation.utils").GenerationMixin
    return "cache" if takes(getattr(mixin, PREPARE), "cache") else OLD_NAME


def start_with_the_cache_it_knows(
    original: Original, model: Any, config: Any, given: Any, *args: Any, **kwargs: Any
) -> Any:
    if knows_only_tuples(type(model)) and not config.cache_implementation:
        took_effect()
        return None
    if not has_an_old_override(type(model)) or config.cache_implementation or model.config.is_encoder_decoder:
        return original(model, config, given, *args, **kwargs)
    from_the_library = any(cls.__module__.startswith("transformers.models.") for cls in type(model).__mro__)
    if (
        config.use_cache
        and given.get(cache_name()) is None
        and getattr(model, "_supports_cache_class", from_the_library)
    ):
        given[cache_name()] = importlib.import_module("transformers").DynamicCache()  # false while it is empty
    if hasattr(given.get(cache_name()), "layers"):
        vars(given[cache_name()])["_for_old_model_code"] = True
    return None


def carry_its_cache(original: Original, model: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    given = original(model, outputs, *args, **kwargs)
    if OLD_NAME in getattr(outputs, "__dataclass_fields__", ()) and own_classes(type(outputs)):
        if cache_name() != OLD_NAME:
            took_effect()
        given[cache_name()] = getattr(outputs, OLD_NAME)
    return given


def prepare_the_old_way(original: Original, model: Any, input_ids: torch.Tensor, *args: Any, **given: Any) -> Any:
    if args or "_preparing" in vars(model):  # a subclass's call of its parent
        return original(model, input_ids, *args, **given)
    took_effect()
    cache = given.pop("cache", None)
    cache = given[OLD_NAME] = given[OLD_NAME] if given.get(OLD_NAME) is not None else cache
    if not model.config.is_encoder_decoder:
        complete(given, input_ids, cache)
        if not all(calls_its_parent(vars(own)[PREPARE]) for own in own_classes(type(model)) if PREPARE in vars(own)):
            given.pop("position_ids", None)  # it makes and cuts its own, but only if it gets none
    accepted = {name: value for name, value in given.items() if takes_any_keyword(original) or takes(original, name)}
    vars(model)["_preparing"] = True
    try:
        return for_forward(model, original(model, input_ids, **accepted))
    finally:
        del vars(model)["_preparing"]


def complete(given: dict[str, Any], input_ids: torch.Tensor, cache: Any) -> None:
    if given.get("attention_mask") is None:  # generate drops one that is all ones
        embeddings, positions = given.get("inputs_embeds"), given.get("position_ids")
        length = input_ids.shape[1] + (0 if embeddings is None else embeddings.shape[1])
        given["attention_mask"] = input_ids.new_ones(
            len(input_ids), length if positions is None else positions.shape[-1]
        )
    if given.get("cache_position") is None:
        length = given["attention_mask"].shape[1]
        new = (given.get("next_sequence_length") or 1) if cache else length
        given["cache_position"] = torch.arange(length - new, length, device=input_ids.device)


def name_the_cache_as_forward_does(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs = original(model, *args, **kwargs)
    if "cache" in inputs and has_an_old_forward(type(model)):
        took_effect()
        inputs[OLD_NAME] = inputs.pop("cache")
    return inputs


def for_forward(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in NEW_ARGUMENTS or takes(model.forward, name)}


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models, old_models, oracle

    rows = models.tokens(2)[:, :4].to(device)
    padded = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]], device=device)
    settings = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    for build in oracle.each(old_models.with_tuple_cache, old_models.with_cache_class):
        model, wanted = build(tie_word_embeddings=False).to(device), rows[:1, 2:]
        lengths: list[int] = []
        for _ in range(6):
            wanted = torch.cat([wanted, model(wanted).logits[:, -1:].argmax(-1)], 1)
        model.words.register_forward_pre_hook(lambda _, inputs, lengths=lengths: lengths.append(inputs[0].shape[1]))
        assert torch.equal(model.generate(rows, attention_mask=padded, **settings)[:1, 2:], wanted)
        assert lengths == [4, 1, 1, 1, 1, 1], f"the cache was not used: {lengths}"
        assert torch.equal(model.generate(rows[:1, 2:], attention_mask=padded[:1, 2:], **settings), wanted)
        uncached = old_models.with_tuple_cache(tie_word_embeddings=False).to(device)
        beams = {"attention_mask": padded, "num_beams": 3, **settings}
        assert torch.equal(model.generate(rows, **beams), uncached.generate(rows, use_cache=False, **beams))
