"""An adapter that is loaded after DeepSpeed has started doesn't last.

The optimizer keeps its own master copy of the weights, and writes that back at the next step. Under ZeRO-3 the
parameters are also empty between steps, so there is nothing to load into.
"""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer, marker

from .. import _zero
from .._shadow import shadowed

PATCH = Patch(
    summary="Keep an adapter that is loaded after DeepSpeed has started.",
    kind="silent",
    when=("peft>=0.5", "deepspeed"),
    module="peft.utils.save_and_load",
    also=("deepspeed.runtime.engine",),
    symptom="the weights differ",
    remedy="Load the adapter before prepare() or deepspeed.initialize().",
    cost="Under ZeRO-3 only: one gather and one broadcast of what the file holds.",
    needs=("transformers",),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)
took_effect = marker(__name__)
engines: weakref.WeakSet[Any] = weakref.WeakSet()


def apply(edit: Editor) -> None:
    edit.wrap("set_peft_model_state_dict", load_for_good)
    edit.also("deepspeed.runtime.engine", lambda edit: edit.wrap("DeepSpeedEngine.__init__", note_the_engine))


def note_the_engine(original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    engines.add(engine)


def load_for_good(original: Original, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if not engines and not any(map(_zero.is_partitioned, parameters.values())):
        return original(model, *args, **kwargs)
    load = model.load_state_dict
    loaded: list[torch.nn.Parameter] = []

    def load_whole(state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Only here do the keys have the parameters' names."""
        loaded.extend(parameters[name] for name in state if name in parameters)
        if any(map(_zero.is_absent, loaded)):
            took_effect()
        with _zero.whole(loaded, "load an adapter", changing=True):
            return load(state, *args, **kwargs)

    with shadowed(model, "load_state_dict", load_whole):
        result = original(model, *args, **kwargs)
    refresh_master_copies({id(parameter) for parameter in loaded if parameter.requires_grad})
    return result


def refresh_master_copies(changed: set[int]) -> None:
    for engine in engines:
        if hasattr(engine.optimizer, "refresh_fp32_params") and changed & set(map(id, engine.module.parameters())):
            engine.optimizer.refresh_fp32_params()
            say("the adapter was loaded after DeepSpeed had started, so the optimizer's copy of it was refreshed.")


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import adapters, models, oracle

    saved = folder / str(torch.distributed.get_rank())
    models.with_lora(models.llama(), seed=2).save_pretrained(str(saved))
    right = oracle.plain_loop(models.with_lora(models.llama(), seed=2), [models.tokens(4)], models.causal_loss)
    for stage, zero in oracle.each((2, {}), (1, {}), (3, {}), (3, {"stage3_param_persistence_threshold": 100})):
        model, _, engine = adapters.trained_under_zero(stage, device, zero=zero)
        model.load_adapter(str(saved), "default", is_trainable=True)
        adapters.step(engine, device)
        right.assert_matched_by(model)
