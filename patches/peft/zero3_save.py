"""Under ZeRO-3 a parameter is empty between steps, so `save_pretrained` writes an adapter of zero-length tensors."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

from .. import _zero

PATCH = Patch(
    summary="Save an adapter whose weights ZeRO-3 has partitioned; stop a save on one rank only.",
    kind="silent",
    when=("peft>=0.5", "deepspeed"),
    module="peft.utils.save_and_load",
    symptom=("is not the adapter that was trained", "zero-length tensors"),
    remedy="Save through trainer.save_model(), or pass state_dict=accelerator.get_state_dict(model).",
    upstream=("huggingface/peft#453", "huggingface/peft#3251"),
    cost="Under ZeRO-3 only: one gather of the adapter, never of the base model.",
    needs=("transformers",),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("get_peft_model_state_dict", gather_the_adapter)


def gather_the_adapter(
    original: Original, model: torch.nn.Module, state_dict: Any = None, *args: Any, **kwargs: Any
) -> Any:
    absent = {name: p for name, p in model.named_parameters(remove_duplicate=False) if _zero.is_absent(p)}
    if not absent:
        return original(model, state_dict, *args, **kwargs)
    # peft picks from the parameters themselves, so that only what it picks is gathered.
    state = model.state_dict() if state_dict is None else state_dict
    live = {name: absent[name] if name in absent and value.numel() == 0 else value for name, value in state.items()}
    picked = original(model, live, *args, **kwargs)
    needed = {name: value for name, value in picked.items() if _zero.is_absent(value)}
    if needed:
        with _zero.whole(needed.values(), "save an adapter"):
            picked.update({name: value.detach().clone() for name, value in needed.items()})
        say("ZeRO-3 has partitioned the adapter, so it was gathered from all ranks to be saved.")
    return picked


def reproduce(device: str, folder: Path) -> None:
    import os

    from compatshim.proof import adapters, models, oracle
    from compatshim.proof.setups import engine_for

    first = torch.distributed.get_rank() == 0
    with_head = [models.with_lora(models.llama(), **adapters.WITH_HEAD) for _ in range(2)]
    engine_for(with_head[0], 3)
    for case, (model, twin) in enumerate([adapters.trained_under_zero(3, device)[:2], with_head]):
        for index, options in enumerate(({}, {"state_dict": model.state_dict()})):
            target = folder / f"{case}-{index}"
            model.save_pretrained(str(target), is_main_process=first, **options)
            torch.distributed.barrier()
            adapters.assert_holds(target, adapters.logits(twin))

    os.environ["COMPATSHIM_RANK_WAIT"] = "1"
    torch.distributed.barrier()
    if first:
        with oracle.stopped("without the other ranks", "on every rank"):
            model.save_pretrained(str(target))
        adapters.assert_holds(target, adapters.logits(twin))
