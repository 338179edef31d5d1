"""Under ZeRO-1 and 2, each rank fills the reduction bucket in the order in which its own gradients appear.

If the ranks use different parameters in a step, as with text on one and images on another, gradients of different
parameters are added together. Here they are held until backward ends, and reduced in one order, with zeros for the
unused. That holds whole gradients, so it is done only for adapters and for models too small for it to matter.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Reduce an adapter's gradients correctly when ranks use different parameters.",
    kind="silent",
    when=("deepspeed>=0.9",),
    module="deepspeed.runtime.zero.stage_1_and_2",
    also=("deepspeed.runtime.engine",),
    symptom="the weights differ",
    remedy="Make every rank use every trainable parameter in each step, in the same order.",
    upstream=("deepspeedai/DeepSpeed#2343",),
    cost="For adapters under ZeRO-1/2 on several ranks: their whole gradients are held until backward ends.",
    needs=("transformers", "accelerate"),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)
ADAPTER_SHARE = 0.1  # of all the model's parameters
NEGLIGIBLE = 1 << 20  # elements, if they also fit the bucket that DeepSpeed has allocated anyway


@dataclass
class Holding:
    releasing: bool = False


ordered: weakref.WeakKeyDictionary[Any, Holding] = weakref.WeakKeyDictionary()  # by ZeRO optimizer


def apply(edit: Editor) -> None:
    edit.wrap("DeepSpeedZeroOptimizer.reduce_ready_partitions_and_remove_grads", hold_the_gradient)
    edit.wrap("DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue", reduce_in_order)
    edit.also("deepspeed.runtime.engine", lambda edit: edit.wrap("DeepSpeedEngine.__init__", choose_for_the_engine))


def choose_for_the_engine(original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    zero = engine.optimizer
    if type(zero).__name__ != "DeepSpeedZeroOptimizer" or engine.has_moe_layers or engine.pipeline_parallelism:
        return
    if torch.distributed.get_world_size(zero.dp_process_group) == 1:
        return
    trained = sum(p.numel() for group in zero.bit16_groups for p in group)
    total = sum(p.numel() for p in engine.module.parameters())
    has_adapter = trained < total and any("peft_config" in vars(module) for module in engine.module.modules())
    if has_adapter or trained <= ADAPTER_SHARE * total or trained <= min(zero.reduce_bucket_size, NEGLIGIBLE):
        ordered[zero] = Holding()


def hold_the_gradient(original: Original, zero: Any, *args: Any) -> None:
    if zero not in ordered or ordered[zero].releasing:
        original(zero, *args)


def reduce_in_order(original: Original, zero: Any) -> Any:
    if zero in ordered:
        ordered[zero].releasing = True
        try:
            for index, group in enumerate(zero.bit16_groups):
                for parameter in group:
                    release(zero, parameter, index)
        finally:
            ordered[zero].releasing = False
    return original(zero)


def release(zero: Any, parameter: torch.nn.Parameter, group_index: int) -> None:
    if not parameter.requires_grad:
        return
    separate = getattr(zero, "use_grad_accum_attribute", False)
    if (parameter.grad_accum if separate else parameter.grad) is None:
        say("some trainable parameters got no gradient; they count as zero, so that the ranks reduce alike.")
        if separate:
            parameter.grad_accum = torch.zeros_like(parameter, dtype=zero.gradient_accumulation_dtype)
        else:
            parameter.grad = torch.zeros_like(parameter)
    zero.reduce_ready_partitions_and_remove_grads(parameter, group_index)


class Branches(torch.nn.ModuleDict):
    """The reproducer's model: it runs the layers that a route names."""

    def __init__(self, width: int = 4) -> None:
        torch.manual_seed(0)
        super().__init__({name: torch.nn.Linear(width, width, bias=False) for name in "abcd"})

    def forward(self, rows: torch.Tensor, route: str) -> torch.Tensor:
        for name in route:
            rows = self[name](rows)
        return rows.square().mean()


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models, oracle
    from compatshim.proof.setups import engine_for

    rank, data = torch.distributed.get_rank(), models.features(2, 2, 2, 3)  # update, micro-batch, rank, row
    settings = [
        (2, {}),
        (1, {}),
        (2, {"overlap_comm": True}),
        (1, {"overlap_comm": True}),
        (2, {"contiguous_gradients": False}),
    ]
    for routes in oracle.each(("ac", "bc"), ("abc", "bac"), ("abc", "c"), ("abcd", "abcd")):

        def mean_loss(model: Any, window: torch.Tensor, routes: tuple[str, str] = routes) -> torch.Tensor:
            return sum(model(window[:, index], route) for index, route in enumerate(routes)) / 2

        right = oracle.plain_loop(Branches(), data, mean_loss)
        for stage, zero in oracle.each(*settings):
            engine = engine_for(Branches(), stage, zero=zero, gradient_accumulation_steps=2)
            for rows in data.flatten(0, 1)[:, rank]:
                engine.backward(engine(rows.to(device), routes[rank]))
                engine.step()
            right.assert_matched_by(engine)

    full = engine_for(Branches(128), 2)
    held: list[bool] = []
    full.module["a"].register_full_backward_pre_hook(
        lambda *_: held.extend(p.grad is not None for p in full.parameters())
    )
    full.backward(full(torch.ones(1, 128, device=device), "abcd"))
    if rank == 0:  # three gradients exist by then, and this rank's slice has only one of them
        assert sum(held) in (1, 2), "full fine-tuning holds whole gradients"
