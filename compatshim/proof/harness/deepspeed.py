"""Lets real DeepSpeed train on CPUs over gloo, with no compiler. None of its arithmetic is touched."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch

from compatshim.patch import Original
from compatshim.proof.harness.tools import editor
from compatshim.versions import holds

INTEL_PACKAGES = ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")


def install() -> None:
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE="1")  # without LOCAL_SIZE it calls numactl
    _import_deepspeed()
    editor("deepspeed.accelerator.cpu_accelerator").wrap(
        "CPU_Accelerator.communication_backend_name", lambda *_: "gloo"
    )
    if holds("accelerate>=0.29"):
        editor("accelerate.state").wrap("PartialState._prepare_backend", _join_the_group)
    else:
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    if holds("torch>=2.4") and holds("deepspeed>=0.15"):  # DeepSpeed allows float16 only on CPUs that are quick at it
        processor = editor("deepspeed.accelerator.cpu_accelerator")
        processor.wrap("CPU_Accelerator.is_fp16_supported", lambda *_: True)
        processor.wrap("CPU_Accelerator.supported_dtypes", lambda original, cpu: [*original(cpu), torch.float16])
    backend = editor("deepspeed.comm.torch")
    if backend.has("build_shm_op"):
        backend.wrap("build_shm_op", lambda _: None)  # C++ that only inference uses
    if holds("torch<2.2"):
        backend.wrap("TorchBackend.all_gather_into_tensor", _gather_by_list)
        backend.wrap("TorchBackend.reduce_scatter_tensor", _scatter_by_all_reduce)
    for gather in ("all_gather", "all_gather_into_tensor"):
        backend.wrap(f"TorchBackend.{gather}", _finish_at_once)
    editor("deepspeed.runtime.zero.stage_1_and_2").wrap("split_half_float_double", _group_by_dtype)


def _import_deepspeed() -> None:
    """Up to 0.14.0 its CPU backend insists on importing two Intel packages, which gloo never uses."""
    if holds("deepspeed<0.14.1"):
        for name in INTEL_PACKAGES:
            sys.modules.setdefault(name, module_from_spec(ModuleSpec(name, None)))
    import deepspeed  # noqa: F401


def _join_the_group(original: Original, *args: Any, **kwargs: Any) -> tuple[str, Any]:
    """Recent accelerate forms a group of CPUs only for cpu=True, and starts DeepSpeed only for cpu=False."""
    from accelerate import DistributedType

    return "gloo", DistributedType.MULTI_CPU


def _finish_at_once(original: Original, *args: Any, **kwargs: Any) -> Any:
    """ZeRO-3 waits only for the last of its gathers, because NCCL finishes them in order. gloo doesn't."""
    work = original(*map(_detached, args), **{name: _detached(value) for name, value in kwargs.items()})
    if work is not None:
        work.wait()
    return work


def _detached(value: Any) -> Any:
    """gloo copies into views of the output, which autograd forbids for one that needs a gradient. NCCL doesn't."""
    return value.detach() if isinstance(value, torch.Tensor) else value


def _group_by_dtype(original: Original, tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Old releases group gradients by type names that no CPU tensor has, and so reduce none."""
    dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
    return original(tensors) or [[tensor for tensor in tensors if tensor.dtype == dtype] for dtype in dtypes]


def _gather_by_list(
    original: Original, backend: Any, output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False
) -> Any:
    pieces = output_tensor.view(torch.distributed.get_world_size(group), -1).unbind()
    return torch.distributed.all_gather(list(pieces), input_tensor.flatten().clone(), group, async_op)


def _scatter_by_all_reduce(
    original: Original, backend: Any, output_tensor: Any, input_tensor: Any, group: Any = None, **_: Any
) -> None:
    summed = input_tensor.clone().view(torch.distributed.get_world_size(group), *output_tensor.shape)
    torch.distributed.all_reduce(summed, group=group)
    output_tensor.copy_(summed[torch.distributed.get_rank(group)])
