"""Lets torch's restricted loader read the plain data that checkpoints hold, for the length of one load."""

from __future__ import annotations

import codecs
import contextlib
import importlib
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from compatshim.versions import holds

from ._shadow import shadowed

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
    named = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes}
    for package in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
        named.update({f"{package}.multiarray.{name}": function for name, function in rebuilders.items()})
    if holds("torch<2.6"):  # its list takes no names, and it doesn't know how pickle spells bytes
        unpickler = torch._weights_only_unpickler
        listed = unpickler._get_user_allowed_globals
        return shadowed(unpickler, listed.__name__, lambda: {**named, "_codecs.encode": codecs.encode, **listed()})
    entries = {(value, name) for name, value in named.items()}
    new = entries.difference(torch.serialization.get_safe_globals())  # leaving the scope removes what it was given
    scope: contextlib.AbstractContextManager[Any] = torch.serialization.safe_globals(list(new))
    return scope


def holds_refused_numpy(checkpoint: Any, *, allows_rng_array: bool) -> bool:
    """Whether the library alone would refuse a file. At best it allows the RNG's array, under this NumPy's name."""
    import numpy

    allowed = {numpy.zeros(0).__reduce__()[0].__module__} if allows_rng_array else set()
    folder = Path(checkpoint)
    generators = [*folder.glob("rng_state*.pth"), *folder.glob("random_states_*.pkl")][:1]  # all ranks' are alike
    others = (*folder.glob("optimizer*"), *folder.glob("scheduler*"))
    return any(_numpy_modules(path) - allowed for path in generators) or any(map(_numpy_modules, others))


def _numpy_modules(path: Path) -> set[str]:
    """Those that the file names. Only its pickle is searched, which holds none of the tensors, and nothing is run."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickled = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):  # the load will report it
        return set()
    return {name.decode() for name in re.findall(rb"c(numpy\._?core\.multiarray)\n", pickled)}


def deepspeed_allowed() -> contextlib.AbstractContextManager[Any]:
    modules = {importlib.import_module(module): names for module, names in DEEPSPEED_RECORDS.items()}
    return numpy_allowed(getattr(module, name) for module, names in modules.items() for name in names)
