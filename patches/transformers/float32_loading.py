"""`from_pretrained` now keeps the checkpoint's dtype, where it loaded float32. Full training in float16 gives NaN.

An old script gets float32. If the evidence comes after the load, the weights are widened then, which is exact, unless
the script has chosen a dtype itself or has begun to train.
"""

from __future__ import annotations

import gc
import weakref
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, OldDefault, Original, Patch, announcer

PATCH = Patch(
    summary="Load an old script's model in float32, unless it names a dtype.",
    kind="legacy",
    when=("transformers>=5.0",),
    module="transformers.modeling_utils",
    symptom="were left in",
    remedy="Pass dtype=torch.float32 to from_pretrained.",
    upstream=("huggingface/transformers#42805",),
    also=("transformers.trainer",),
    cost="The weights take twice the memory of a half-precision checkpoint, as they did.",
    needs=("accelerate",),
)

say = announcer(__name__)
HALF = (torch.float16, torch.bfloat16)
WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")
_left_in_half: weakref.WeakSet[Any] = weakref.WeakSet()


def widen_earlier_models() -> None:
    for model in list(_left_in_half):
        if is_in_training(model):
            say(
                f"the script is old, but {type(model).__name__} is already training in {model.dtype}. {WAY_OUT}",
                advice=True,
            )
        else:
            torch.nn.Module.float(model)
            for config in {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}.values():
                config.dtype = torch.float32
            FLOAT32.announce()
    _left_in_half.clear()


FLOAT32 = OldDefault("models load in float32", "transformers<5.0", widen_earlier_models)
WAY_OUT = "If it was written for transformers 4, set COMPATSHIM_WRITTEN_FOR, or pass dtype=torch.float32."


def apply(edit: Editor) -> None:
    edit.old_default(FLOAT32)
    edit.wrap("PreTrainedModel.from_pretrained", load_in_float32)
    for cast in ("to", "half", "bfloat16"):
        edit.wrap(f"PreTrainedModel.{cast}", note_the_choice)
    edit.also("transformers.trainer", lambda there: there.wrap("Trainer.train", warn_of_float16))


def load_in_float32(original: Original, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    quantized = kwargs.get("quantization_config") or getattr(kwargs.get("config"), "quantization_config", None)
    if kwargs.get("dtype") is not None or kwargs.get("torch_dtype") is not None or quantized:
        return original(cls, *args, **kwargs)
    if FLOAT32.wanted:
        FLOAT32.announce()
        return original(cls, *args, **{**kwargs, "dtype": torch.get_default_dtype()})
    loaded = original(cls, *args, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if model.dtype in HALF and not getattr(model, "is_quantized", False):
        _left_in_half.add(model)
    return loaded


def note_the_choice(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    names_a_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if model in _left_in_half and (names_a_dtype or original.__name__ != "to"):
        _left_in_half.discard(model)
    return original(model, *args, **kwargs)


def is_in_training(model: Any) -> bool:
    """An optimizer's state, a gradient bucket or a shard would be left in the old dtype."""
    parameters = list(model.parameters())
    if any(p.grad is not None or hasattr(p, "ds_id") or hasattr(p, "full_tensor") for p in parameters):
        return True
    for found in gc.get_objects():
        if issubclass(type(found), torch.optim.Optimizer) and any(
            p in vars(found).get("state", ()) for p in parameters
        ):
            return True
        if type(found).__name__ in WRAPPERS and any(module is model for module in found.modules()):
            return True
    return False


def warn_of_float16(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _left_in_half and not trainer.is_deepspeed_enabled and not trainer.is_fsdp_enabled:
        trained = (p for model in _left_in_half for p in model.parameters() if p.requires_grad)
        if any(module in _left_in_half for module in trainer.model.modules()) and any(
            p.dtype == HALF[0] for p in trained
        ):
            say(
                f"the weights are the checkpoint's float16, in which training usually ends in NaN. {WAY_OUT}",
                advice=True,
            )
    return original(trainer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from transformers import AutoModelForCausalLM, TrainingArguments

    from compatshim.proof import models, oracle

    models.llama().half().save_pretrained(folder)
    if not PATCH.in_range:
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        assert loaded.dtype == torch.float32, f"the weights were left in {loaded.dtype}"
        return
    early, cast, trained = (AutoModelForCausalLM.from_pretrained(folder).to(device) for _ in range(3))
    cast.half()
    optimizer = torch.optim.Adam(trained.parameters())
    models.causal_loss(trained, models.tokens(2).to(device)).backward()
    optimizer.step()
    optimizer.zero_grad()
    with oracle.told("evaluation_strategy", "float32"):
        TrainingArguments(str(folder), use_cpu=device == "cpu", evaluation_strategy="no")
        late, asked = (AutoModelForCausalLM.from_pretrained(folder, torch_dtype=dtype) for dtype in (None, "auto"))
        assert early.dtype == late.dtype == early.config.dtype == torch.float32, (
            f"the weights were left in {late.dtype}"
        )
    assert cast.dtype == asked.dtype == trained.dtype == torch.float16
    assert oracle.distance(oracle.weights(early), oracle.weights(late)) == 0
