"""Lets torch's restricted loader read the plain data that checkpoints hold, for the length of one load."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterable
from typing import Any

import torch

NUMBERS = "?bBhHiIlLqQefd"  # NumPy's codes for booleans, integers and floats; objects stay refused
DEEPSPEED_RECORDS = {
    "deepspeed.runtime.fp16.loss_scaler": ("LossScaler", "DynamicLossScaler"),
    "deepspeed.runtime.zero.config": ("ZeroStageEnum",),
    "deepspeed.utils.tensor_fragment": ("fragment_address",),
}


def numpy_allowed(also: Iterable[type] = ()) -> contextlib.AbstractContextManager[Any]:
    """Each entry is a pair of an object and its name in the file, so a library's own list can't remove it early."""
    import numpy

    rebuilders = {"_reconstruct": numpy.zeros(0).__reduce__()[0], "scalar": numpy.float64(0).__reduce__()[0]}
    classes = {numpy.ndarray, numpy.dtype, *(type(numpy.dtype(code)) for code in NUMBERS), *also}
    entries = {(cls, f"{cls.__module__}.{cls.__qualname__}") for cls in classes}
    for package in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
        entries |= {(function, f"{package}.multiarray.{name}") for name, function in rebuilders.items()}
    new = entries.difference(torch.serialization.get_safe_globals())  # leaving the scope removes what it was given
    scope: contextlib.AbstractContextManager[Any] = torch.serialization.safe_globals(list(new))
    return scope


def deepspeed_allowed() -> contextlib.AbstractContextManager[Any]:
    modules = {importlib.import_module(module): names for module, names in DEEPSPEED_RECORDS.items()}
    return numpy_allowed(getattr(module, name) for module, names in modules.items() for name in names)
