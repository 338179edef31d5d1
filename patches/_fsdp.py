"""Brings an FSDP model back to the state between two steps. It uses FSDP's private state: little of this is public."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def uncompiled(model: nn.Module) -> nn.Module:
    return model._modules.get("_orig_mod", model)


def is_fsdp1(module: nn.Module) -> bool:
    return _inherits(module, "FullyShardedDataParallel")


def is_fsdp2(module: nn.Module) -> bool:
    return _inherits(module, "FSDPModule")


def _inherits(module: nn.Module, class_name: str) -> bool:
    """By name, because importing FSDP is slow and FSDP2 has moved between releases."""
    return any(cls.__name__ == class_name and cls.__module__.startswith("torch.") for cls in type(module).__mro__)


def root_of(model: nn.Module) -> nn.Module | None:
    return next((module for module in (model, uncompiled(model)) if is_fsdp1(module) or is_fsdp2(module)), None)


def abandon_step(root: nn.Module) -> None:
    """Forget a step that an exception cut short: reshard, drop its gradients and hooks. Harmless between steps."""
    if torch.cuda.is_available() and torch.cuda.is_initialized():
        torch.cuda.synchronize()  # FSDP's side streams may still use the buffers
    with torch.no_grad():
        if is_fsdp1(root):
            _abandon_fsdp1_step(root)
        else:
            _abandon_fsdp2_step(root)


def _abandon_fsdp1_step(root: Any) -> None:
    from torch.distributed.fsdp._common_utils import TrainingState

    if root._is_root is None:  # it has never run
        return
    for unit in root.fsdp_modules(root):
        unit.training_state = TrainingState.IDLE
        if unit._handle:
            _reset_fsdp1_handle(unit, unit._handle)
    root._post_backward_callback_queued = False
    order = root._exec_order_data
    if order.is_first_iter:  # the first forward teaches FSDP the order of the units, and this one may be partial
        order.handles_pre_forward_order.clear()
        for handle in order.all_handles:
            handle._pre_forward_order_index = None
        order.handles_post_forward_order.clear()
    else:
        order.next_iter()


def _reset_fsdp1_handle(unit: Any, handle: Any) -> None:
    from torch.distributed.fsdp._common_utils import HandleTrainingState
    from torch.distributed.fsdp._runtime_utils import _catch_all_reshard

    flat = handle.flat_param
    handle._training_state = HandleTrainingState.IDLE
    flat.grad = None
    _catch_all_reshard(unit)
    if handle._use_orig_params:
        handle._use_sharded_views()  # under NO_SHARD nothing reshards, and the modules still hold forward's views
    hook_state = vars(flat).pop("_post_backward_hook_state", None)
    if hook_state:
        hook_state[-1].remove()
    vars(flat).pop("_saved_grad_shard", None)
    flat._post_backward_called = False
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._needs_pre_forward_unshard = False
    handle._post_forward_index = None


def _abandon_fsdp2_step(root: Any) -> None:
    state = root._get_fsdp_state()
    if state._is_root is None:
        return
    units = state._state_ctx.all_states
    groups = [group for unit in units for group in _fsdp2_groups(unit)]
    if hasattr(root, "reset_iter_state"):  # torch 2.13
        root.reset_iter_state()
    else:
        idle = type(state._training_state).IDLE
        for unit in units:
            unit._training_state = idle
            unit._modules_to_run_forward.clear()
        for group in groups:
            group._training_state, group._all_gather_result = idle, None
            group._post_forward_indices.clear()
            group._to_sharded()
        state._comm_ctx.post_forward_order.clear()
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
    for parameter in (parameter for group in groups for parameter in group.fsdp_params):
        # zero_grad() reaches only the shards; gradients not yet reduced sit on the gathered copies.
        parameter.sharded_param.grad = None
        if "unsharded_accumulated_grad" in vars(parameter):  # later, only a view of the gathered copy's gradient
            parameter.unsharded_accumulated_grad = None
        if getattr(parameter, "_unsharded_param", None) is not None:
            parameter._unsharded_param.grad = None


def _fsdp2_groups(unit: Any) -> list[Any]:
    groups = unit._fsdp_param_groups if hasattr(unit, "_fsdp_param_groups") else [unit._fsdp_param_group]
    return [group for group in groups if group is not None]


def unwrap_finished_units(module: nn.Module) -> None:
    """Undo an FSDP1 wrapping that failed half way, leaving whole parameters on the CPU. Every rank must call this."""
    for name, child in list(module.named_children()):
        if is_fsdp1(child):
            _restore_parameters(child)
            setattr(module, name, _without_units(child))
        else:
            unwrap_finished_units(child)


def _restore_parameters(unit: Any) -> None:
    with unit.summon_full_params(unit, writeback=False):
        slots = [
            (module, name, parameter)
            for module in unit.modules()
            for name, parameter in module._parameters.items()
            if parameter is not None and name != "_flat_param"
        ]
        copies = {id(p): nn.Parameter(p.detach().to("cpu", copy=True), p.requires_grad) for _, _, p in slots}
    for module, name, parameter in slots:
        vars(module).pop(name, None)
        module._parameters[name] = copies[id(parameter)]
    for module in unit.modules():
        module._parameters.pop("_flat_param", None)
        vars(module).pop("_flat_param", None)


def _without_units(module: nn.Module) -> nn.Module:
    inner = module.module if is_fsdp1(module) else module
    for name, child in list(inner.named_children()):
        setattr(inner, name, _without_units(child))
    return inner
