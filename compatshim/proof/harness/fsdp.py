"""Lets real FSDP shard on CPUs, by lifting the checks for a GPU. Sharding and training stay the libraries' own."""

from __future__ import annotations

import os
from typing import Any

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.fsdp import _init_utils

from compatshim.patch import Original
from compatshim.proof.harness.tools import editor
from compatshim.versions import holds


def install() -> None:
    state = editor("accelerate.state")
    state.wrap("PartialState._prepare_backend", lambda *_, **__: ("gloo", DistributedType.MULTI_CPU))
    state.wrap("PartialState.__init__", pass_for_gpus)
    editor(FullyShardedDataParallelPlugin.__module__).wrap("FullyShardedDataParallelPlugin.__post_init__", sync_on_cpu)
    _init_utils._check_module_states_for_sync_module_states = lambda states: None
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor  # offloading pins memory and waits for a stream
    torch.cpu.Stream.synchronize = lambda stream: None
    if holds("torch>=2.6,<2.8"):  # FSDP2 is there, but wasn't yet meant for CPUs
        torch.cpu.Stream.record_event = lambda stream, event=None: torch.cpu.Event()
        torch.cpu.Stream.wait_event = lambda stream, event: None
    if holds("torch>=2.6,<2.13"):
        editor("torch.distributed").wrap("reduce_scatter_tensor", average_over_gloo)
    if holds("accelerate>=1.6,<1.8"):
        editor("accelerate.utils.fsdp_utils").wrap("fsdp2_load_full_state_dict", load_on_cpu)


class CudaMeansCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if kwargs and kwargs.get("device") == "cuda":
            kwargs = {**kwargs, "device": "cpu"}
        return func(*args, **(kwargs or {}))


def load_on_cpu(original: Original, *args: Any, **kwargs: Any) -> Any:
    """These releases broadcast the weights through CUDA tensors, whatever the device."""
    with CudaMeansCpu():
        return original(*args, **kwargs)


def average_over_gloo(original: Original, output: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Asked for a mean, gloo gives the sum in some of these releases."""
    if kwargs.get("op") != torch.distributed.ReduceOp.AVG:
        return original(output, *args, **kwargs)
    original(output, *args, **{**kwargs, "op": torch.distributed.ReduceOp.SUM})
    output /= torch.distributed.get_world_size(kwargs.get("group"))


def pass_for_gpus(original: Original, state: PartialState, *args: Any, **kwargs: Any) -> None:
    """On CPUs accelerate silently uses DDP instead."""
    original(state, *args, **kwargs)
    if os.environ.get("ACCELERATE_USE_FSDP") == "true" and state.distributed_type == DistributedType.MULTI_CPU:
        state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")


def sync_on_cpu(original: Original, plugin: FullyShardedDataParallelPlugin) -> None:
    """With sync_module_states, the plugin looks for a GPU on which to build modules that are on meta."""
    if int(getattr(plugin, "fsdp_version", None) or os.environ.get("FSDP_VERSION", "1")) == 2:
        original(plugin)
        return
    lean = bool(plugin.cpu_ram_efficient_loading)
    sync = bool(plugin.sync_module_states) or lean
    plugin.sync_module_states = plugin.cpu_ram_efficient_loading = False
    original(plugin)
    plugin.sync_module_states, plugin.cpu_ram_efficient_loading = sync, lean
    if sync:
        plugin.param_init_fn = lambda module: module.to_empty(device="cpu", recurse=False)
