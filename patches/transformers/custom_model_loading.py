"""`from_pretrained` now builds a model on the meta device, and expects `_init_weights` to fill in what isn't loaded.

Model code that computes a mask or a position table in its constructor gets uninitialised memory instead, and an
`_init_weights` that writes through `.data` overwrites weights that were loaded. Neither raises.

A model with its own code is built with only its large parameters on the meta device, and keeps what its constructor
made wherever the checkpoint has nothing. `_init_weights` still runs, but can't write to a loaded weight.
"""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compatshim.patch import Editor, Original, Patch, announcer, marker

from ._model_code import own_classes

PATCH = Patch(
    summary="Load a model with its own code with the checkpoint's weights and its constructor's buffers.",
    kind="silent",
    when=("transformers>=5.0",),
    module="transformers.modeling_utils",
    symptom=("after loading", "expected device meta"),
    remedy="Fill the buffers in _init_weights, with the functions of transformers.initialization.",
    upstream=("huggingface/transformers#48892",),
    cost="Buffers, and parameters of up to 65,536 values, are built on the CPU once.",
)

say = announcer(__name__)
took_effect = marker(__name__)
SMALL = 1 << 16  # such as a norm's gain, which _init_weights often leaves to the constructor
_building = contextvars.ContextVar("building", default=False)


def apply(edit: Editor) -> None:
    edit.wrap("PreTrainedModel.from_pretrained", load_apart_from_any_outer_model)
    edit.wrap("PreTrainedModel.get_init_context", build_buffers_for_real)
    edit.wrap("PreTrainedModel.initialize_weights", wait_for_the_checkpoint)
    edit.wrap("PreTrainedModel._move_missing_keys_from_meta_to_device", keep_what_the_constructor_made)
    edit.wrap("PreTrainedModel._initialize_missing_keys", spare_the_loaded_weights)
    edit.wrap("PreTrainedModel._initialize_weights", leave_an_old_rotary_table)


def load_apart_from_any_outer_model(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    token = _building.set(False)  # a constructor may load a part, such as a vision tower
    try:
        return original(*args, **kwargs)
    finally:
        _building.reset(token)


def build_buffers_for_real(original: Original, cls: type, /, *args: Any, **kwargs: Any) -> list[Any]:
    contexts = original(cls, *args, **kwargs)
    on_meta = [isinstance(context, torch.device) and context.type == "meta" for context in contexts]
    if not own_classes(cls) or not any(on_meta):
        return contexts  # type: ignore[no-any-return]
    return [large_parameters_on_meta() if meta else context for context, meta in zip(contexts, on_meta)]


@contextlib.contextmanager
def large_parameters_on_meta() -> Iterator[None]:
    replaced: dict[int, tuple[Any, Any]] = {}  # a parameter that is registered twice stays one

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        if not _building.get() or type(parameter) is not torch.nn.Parameter or parameter.numel() <= SMALL:
            return None
        if parameter.is_meta or hasattr(parameter, "_is_hf_initialized"):
            return None
        known = replaced.get(id(parameter))
        if known is None or known[0]() is not parameter:
            empty = torch.nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            vars(empty).update(vars(parameter))
            known = replaced[id(parameter)] = (weakref.ref(parameter), empty)
        return known[1]

    token = _building.set(True)
    handle = torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        with torch.random.fork_rng(devices=[]):  # on the meta device, a constructor draws nothing
            yield
    finally:
        handle.remove()
        _building.reset(token)


def wait_for_the_checkpoint(original: Original, model: Any) -> None:
    if not _building.get():
        original(model)


def keep_what_the_constructor_made(original: Original, model: Any, missing: Any, *args: Any, **kwargs: Any) -> None:
    made = {}
    if own_classes(type(model)):
        made = {name: model.get_parameter_or_buffer(name) for name in missing}
        made.update(model.named_non_persistent_buffers(remove_duplicate=False))
    original(model, missing, *args, **kwargs)
    kept = []
    with torch.no_grad():
        for name, tensor in made.items():
            now = model.get_parameter_or_buffer(name)
            if (
                not tensor.is_meta
                and now is not tensor
                and type(now.data) is torch.Tensor
                and now.shape == tensor.shape
            ):
                now.copy_(tensor)
                kept.append(name)
    kept = [name for name in kept if own_classes(type(owner_of(model, name)))]  # _init_weights knows the libraries'
    if kept:
        say(f"{type(model).__name__} keeps what its constructor made, such as {kept[-1]}.", topic="kept")


def owner_of(model: Any, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def spare_the_loaded_weights(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    tensors = (*model.parameters(), *model.buffers()) if own_classes(type(model)) else ()
    loaded = {address(tensor) for tensor in tensors if getattr(tensor, "_is_hf_initialized", False)} - {0}
    with Spare(loaded) if loaded else contextlib.nullcontext():
        original(model, *args, **kwargs)


class Spare(TorchFunctionMode):
    """Skips each write to the given storages, through whichever view it comes."""

    def __init__(self, addresses: set[int]) -> None:
        super().__init__()
        self.addresses = addresses

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, target = getattr(function, "__name__", ""), args[0] if args else (kwargs or {}).get("tensor")
        sets_data = name == "__set__" and getattr(function.__self__, "__name__", "") == "data"
        in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if (in_place or sets_data or name == "__setitem__") and address(target) in self.addresses:
            say("the model's _init_weights would overwrite weights from the checkpoint; they are kept.")
            return target if in_place else None
        return function(*args, **(kwargs or {}))


def address(tensor: Any) -> int:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta and not tensor.is_sparse
    return int(tensor.untyped_storage().data_ptr()) if plain else 0


def leave_an_old_rotary_table(original: Original, model: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """The library's _init_weights would recompute it with a method that older classes lack."""
    is_table = "RotaryEmbedding" in type(module).__name__ and getattr(module, "rope_type", "default") == "default"
    if not (is_table and hasattr(module, "original_inv_freq") and own_classes(type(module))) or hasattr(
        module, "compute_default_rope_parameters"
    ):
        original(model, module, *args, **kwargs)
    else:
        took_effect()


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import old_models, oracle

    saved = old_models.with_tuple_cache(width=160)
    saved.save_pretrained(folder)
    loaded = type(saved).from_pretrained(folder).to(device)
    assert oracle.distance(oracle.weights(loaded), oracle.weights(saved)) == 0, "other weights after loading"
    for block in loaded.blocks:
        assert torch.equal(block.visible.cpu(), saved.blocks[0].visible), "another mask after loading"
    assert torch.equal(loaded.places.cpu(), saved.places), "another position table after loading"
