"""A label count that notes what the code that computes the loss does with it. Its values are the plain count's."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map


class Use(enum.IntEnum):
    NONE = 0
    UNKNOWN = 1  # it was read, or it can't be watched
    IN_LOSS = 2  # it met a tensor that has a gradient


class Watch:
    def __init__(self, use: Use = Use.NONE) -> None:
        self.use = use

    def note(self, use: Use) -> None:
        self.use = max(self.use, use)

    def over(self, count: Any) -> Any:
        watched = torch.Tensor._make_subclass(WatchedCount, torch.as_tensor(count))
        watched.plain, watched.watch = torch.as_tensor(count), self
        return watched


class WatchedCount(torch.Tensor):
    """It listens at the dispatcher, which also hears `torch.tensor(count)` and C++ code, but not `count.device`."""

    plain: torch.Tensor
    watch: Watch

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [value for value in tree_flatten((args, kwargs))[0] if isinstance(value, torch.Tensor)]
        watch = next(tensor.watch for tensor in tensors if isinstance(tensor, cls))
        others = [tensor for tensor in tensors if not isinstance(tensor, cls)]
        result = operation(*tree_map(plain, args), **tree_map(plain, kwargs or {}))
        if not others and isinstance(result, torch.Tensor):
            return watch.over(result)  # moved, cast or clamped, it is still only the count
        watch.note(Use.IN_LOSS if any(tensor.requires_grad for tensor in others) else Use.UNKNOWN)
        return result

    # These go round the dispatcher.

    def read(self) -> torch.Tensor:
        self.watch.note(Use.UNKNOWN)
        return self.plain

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, **options: Any) -> Any:
        return self.read().numpy(**options)

    def data_ptr(self) -> Any:
        return self.read().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.read().clone()

    def __format__(self, layout: str) -> str:
        return format(self.plain, layout)

    def __repr__(self) -> str:
        return repr(self.plain)


def plain(value: Any) -> Any:
    return value.plain if isinstance(value, WatchedCount) else value
