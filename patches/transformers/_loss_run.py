"""Finds out whether a Trainer's loss is one micro-batch's mean, or already its share of the whole accumulation."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

from compatshim.versions import holds

from . import _loss_code
from ._watched_count import Use, Watch

running: dict[Any, Run] = {}  # by accelerator


class Step:
    """One micro-batch, from `training_step` to backward."""

    def __init__(self, watch: Watch, count: Any) -> None:
        self.watch, self.count = watch, count
        self.in_stock_step = self.made_up_for_ranks = False
        self.computed: Any = None  # what compute_loss gave the stock step
        self.corrected: Any = None


class Run:
    """What is known of one Trainer's loss. Each fact is found once, when it is first needed."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.compute_loss, self.training_step = trainer.compute_loss, trainer.training_step
        self.loss_function = getattr(trainer, "compute_loss_func", None)
        self.known_use = Use.NONE
        self.step: Step | None = None
        self.window = 0
        self.compared: set[int] = set()
        self.expects_a_divider = holds("transformers<4.46.2")  # it multiplies by the accumulation first

    def micro_batches(self) -> int:
        known = self.window or getattr(self.trainer, "current_gradient_accumulation_steps", 0)
        return int(known or self.trainer.args.gradient_accumulation_steps)

    def watch(self, count: Any, model: Any) -> tuple[Any, Watch]:
        """The count to hand on, and what will have been done with it. A loss that uses it is watched only once."""
        if count is None:
            return count, Watch()
        if self.known_use or self._splits_rows or not isinstance(count, (int, torch.Tensor)):
            return count, Watch(self.known_use or Use.UNKNOWN)
        if not self._watchable(model):
            return count, Watch(Use.NONE if self._code_ignores_count else Use.UNKNOWN)
        watch = Watch()
        return watch.over(count), watch

    def is_mean(self, watch: Watch) -> bool:
        self.known_use = watch.use
        if watch.use:
            return False
        if self.declared_scaled is not None:
            return not self.declared_scaled and not self.step_scales_by_hand
        return self.predates_the_count or not self.scales_by_hand

    @functools.cached_property
    def is_alone(self) -> bool:
        """One process and one device, with nothing beneath Trainer that divides the loss."""
        trainer, accelerator = self.trainer, self.trainer.accelerator
        divides = trainer.is_deepspeed_enabled or accelerator.gradient_accumulation_steps > 1
        return bool(accelerator.num_processes == 1 and trainer.args.n_gpu <= 1 and not divides)

    @functools.cached_property
    def declared_scaled(self) -> bool | None:
        if self.loss_function is not None and not callable(self.loss_function):
            return True  # how trl declares it
        return getattr(self.trainer, "loss_is_scaled_for_ga", None)

    @functools.cached_property
    def predates_the_count(self) -> bool:
        """Such code was written for a Trainer that divided every loss."""
        return not (_loss_code.takes_count_by_name(self.compute_loss) and _loss_code.takes_count(self.training_step))

    @functools.cached_property
    def scales_by_hand(self) -> bool:
        counters = [
            getattr(type(self.trainer), name, None) for name in ("get_batch_samples", "_get_num_items_in_batch")
        ]
        sees_the_window = bool(_loss_code.own_functions(None, filter(None, counters)))
        return sees_the_window or _loss_code.scales_by_hand(self._own_code, self._accumulation)

    @functools.cached_property
    def step_scales_by_hand(self) -> bool:
        return _loss_code.scales_by_hand(_loss_code.own_functions(None, [self.training_step]), self._accumulation)

    @functools.cached_property
    def minds_the_ranks(self) -> bool:
        return _loss_code.minds_the_ranks(self._own_code)

    @functools.cached_property
    def ranks_counted(self) -> int:
        """How many processes' labels are in the count. Their gradients are averaged, so a loss must make up for it."""
        arguments, accelerator = self.trainer.args, self.trainer.accelerator
        if not getattr(arguments, "average_tokens_across_devices", False):
            return 1
        if arguments.n_gpu > 1 and holds("transformers>=4.57"):
            return int(arguments.n_gpu)
        parallelism = getattr(accelerator, "parallelism_config", None) if holds("transformers>=5.10") else None
        sharing = self.trainer.get_tp_size() if holds("transformers>=5.19") else getattr(parallelism, "tp_size", 1)
        return int(accelerator.num_processes // sharing)

    def stock_loss_makes_up_for_ranks(self, count: Any) -> bool:
        if not self._since_4_49:
            return bool(self.trainer.model_accepts_loss_kwargs)
        return count is not None and bool(self.trainer.model_accepts_loss_kwargs or self.loss_function)

    @functools.cached_property
    def _splits_rows(self) -> bool:
        """Sequence and context parallelism reduce the loss in ways of their own."""
        parallelism = getattr(self.trainer.accelerator, "parallelism_config", None)
        return any(getattr(parallelism, size, 1) > 1 for size in ("sp_size", "cp_size"))

    @functools.cached_property
    def _since_4_49(self) -> bool:
        return holds("transformers>=4.49")

    @property
    def _accumulation(self) -> int:
        return int(self.trainer.args.gradient_accumulation_steps)

    @functools.cached_property
    def model(self) -> Any:
        model = self.trainer.model
        while inner := model._modules.get("_orig_mod") or model._modules.get("_fsdp_wrapped_module"):
            model = inner
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @functools.cached_property
    def _own_code(self) -> list[Any]:
        of_trainer = [self.compute_loss, self.training_step, self.loss_function]
        return [
            *_loss_code.own_functions(self.trainer, filter(None, of_trainer)),
            *_loss_code.own_functions(self.model, [type(self.model).forward]),
        ]

    def _watchable(self, model: Any) -> bool:
        """A tensor subclass would break a compiled graph, and other devices have dispatchers of their own."""
        if "_is_eager" not in vars(self):
            self._is_eager = not any(map(_is_compiled, model.modules()))
        return self._is_eager and self.trainer.args.n_gpu <= 1 and self.trainer.args.device.type in ("cpu", "cuda")

    @functools.cached_property
    def _code_ignores_count(self) -> bool:
        if _loss_code.own_functions(None, [self.compute_loss]):
            return _loss_code.never_reads_count(self.compute_loss)
        if self.loss_function is not None:
            return _loss_code.never_reads_count(self.loss_function)
        if self.trainer.label_smoother is not None:
            return _loss_code.COUNT not in inspect.signature(self.trainer.label_smoother).parameters
        return _loss_code.never_reads_count(type(self.model).forward) or _loss_code.stock_head_ignores_count(self.model)


def _is_compiled(module: Any) -> bool:
    return (
        "_orig_mod" in module._modules
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )
