"""`torch.compile(block)` puts `_orig_mod` into the names of the block's weights, and `save_pretrained` keeps it.

`from_pretrained` doesn't know those names, and initialises the blocks at random. Models are now saved under their plain
names, and a folder of safetensors that was saved with the others is loaded in full.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from .._bad_files import tensor_names
from ._saved_names import COMPILED, Loader, uncompiled

PATCH = Patch(
    summary="Save and load a model whose blocks are compiled.",
    kind="silent",
    when=("transformers>=4.31", "torch>=2.0"),
    module="transformers.modeling_utils",
    symptom="is not the saved one",
    remedy="Compile in place, with block.compile().",
    upstream=("pytorch/pytorch#101107",),
    needs=("accelerate", "torch>=2.1"),
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("PreTrainedModel.save_pretrained", save_plain_names)
    edit.wrap("PreTrainedModel.from_pretrained", load_compiled_names)


def save_plain_names(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    state = kwargs.get("state_dict") or {}
    if any(map(COMPILED.search, state)):
        kwargs["state_dict"] = {uncompiled(key): tensor for key, tensor in state.items()}
        if len(kwargs["state_dict"]) < len(state):
            raise ValueError("compatshim: the state dict holds a weight both with _orig_mod in its name and without.")
        say("the weights of compiled modules are saved under their plain names.")
    with without_compile_wrappers(model):
        return original(model, *args, **kwargs)


@contextlib.contextmanager
def without_compile_wrappers(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for parent in list(model.modules()):
            for name, child in list(parent._modules.items()):
                if child is not None and "_orig_mod" in child._modules:
                    stack.callback(parent._modules.__setitem__, name, child)
                    parent._modules[name] = child._modules["_orig_mod"]
                    say("the weights of compiled modules are saved under their plain names.")
        yield


def load_compiled_names(original: Original, cls: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(cls, *args, **kwargs)
    source = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    saved = (
        compiled_tensors(Path(source, kwargs.get("subfolder") or "")) if source and not kwargs.get("variant") else {}
    )
    if saved:
        try:
            filled, _ = Loader(result[0] if isinstance(result, tuple) else result).load(saved)
        except RuntimeError as error:
            raise RuntimeError(
                f"compatshim: {source} holds weights under _orig_mod names, and {error}. Load it whole on the CPU, "
                "and save it again."
            ) from error
        say(f"{len(filled)} weights in {source} have _orig_mod in their names; they are loaded, whatever was reported.")
    return result


def compiled_tensors(folder: Path) -> dict[str, Any]:
    single = folder / "model.safetensors"
    found = {}
    with contextlib.suppress(OSError, ValueError):  # a name on the hub, or a file that the load didn't use
        for path in [single] if single.is_file() else folder.glob("model-*-of-*.safetensors"):
            if names := [name for name in tensor_names(path) if COMPILED.search(name)]:
                from safetensors import safe_open

                with safe_open(path, "pt") as file:
                    found.update({name: file.get_tensor(name) for name in names})
    return found


def reproduce(device: str, folder: Path) -> None:
    from unittest import mock

    import torch
    from safetensors.torch import save_file

    from compatshim.proof import models, oracle, resumes
    from compatshim.versions import holds

    def compiled() -> Any:
        model = models.llama(tie_word_embeddings=True)
        model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
        model.lm_head = torch.compile(model.lm_head, backend="eager")
        return model

    def require_saved(model: Any) -> None:
        loaded = oracle.weights(type(model).from_pretrained(folder))
        assert oracle.distance(loaded, oracle.weights(model)) == 0, "the loaded model is not the saved one"

    model = models.llama().to(device)
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    model.save_pretrained(folder, **({} if holds("transformers>=4.35") else {"safe_serialization": True}))
    require_saved(model)
    assert not any(map(COMPILED.search, tensor_names(folder / "model.safetensors"))), "it needs compatshim to load"
    assert "_orig_mod" in model.model.layers[1]._modules, "the model is no longer compiled"
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})  # as it was saved without the patch
    require_saved(model)
    with mock.patch("torch._dynamo.config.disable", True):  # the names matter here, and compiling is slow
        resumes.trainer_resume(device, folder / "run", model=compiled, stops=[1], max_steps=2).require()
