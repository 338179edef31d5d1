"""Loads weights that a file holds under other names, or in other shapes, than the model has."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from compatshim.versions import holds

COMPILED = re.compile(r"(?<![^.])_orig_mod\.")

Tensors = Mapping[str, torch.Tensor]


def uncompiled(name: str) -> str:
    return COMPILED.sub("", name)


class Loader:
    def __init__(self, model: Any) -> None:
        self.model = model._modules.get("_orig_mod", model)
        named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        self.own = {name.replace("_checkpoint_wrapped_module.", ""): tensor for name, tensor in named}
        self.targets = {uncompiled(name): tensor for name, tensor in self.own.items()}
        self.converts = holds("transformers>=5.0") and _is_a(self.model, "PreTrainedModel")
        self.used_to_save = self._conversions(getattr(self.model, "_weight_conversions", None)) if self.converts else []

    def loads_as_it_is(self, key: str) -> bool:
        """A name can stay while its tensor is transposed, or pass to another tensor."""
        if key not in self.own:
            return False
        name, pattern = self._rename(uncompiled(key), self.used_to_save)
        return name not in self.targets or (pattern is None and name == uncompiled(key))

    def load(self, saved: Tensors) -> tuple[list[torch.Tensor], list[str]]:
        """Copy in place, since an optimizer may hold the parameters. Returns those filled, and the keys left over."""
        left, filled = {uncompiled(key): tensor for key, tensor in saved.items()}, []
        for conversions in (self.used_to_save, *([self._conversions(None)] if self.converts else [])):
            for name, tensor in self._converted(left, conversions):
                filled.append(self._copy(name, tensor))
        return filled, list(left)

    def _converted(self, left: dict[str, torch.Tensor], conversions: list[Any]) -> Iterator[tuple[str, torch.Tensor]]:
        """Takes what it can place out of `left`."""
        converters = {pattern: each for each in conversions if _is_converter(each) for pattern in each.source_patterns}
        groups: dict[str, Any] = {}
        for key in sorted(left, key=_in_numeric_order):  # experts are stacked in the order of their arrival
            name, pattern = self._rename(key, conversions)
            if name not in self.targets:
                name, pattern = self._by_name_alone(key), None
            if name in self.targets and pattern is None:
                yield name, left.pop(key)
            elif name in self.targets:
                if name not in groups:
                    groups[name] = copy.deepcopy(converters[pattern])
                groups[name].add_tensor(name, key, pattern, left.pop(key))
        for name, converter in groups.items():
            result = converter.convert(name, model=self.model, config=self.model.config)
            for target, tensor in (result[0] if isinstance(result, tuple) else result).items():
                yield target, tensor[0] if isinstance(tensor, list) else tensor

    def _rename(self, key: str, conversions: list[Any]) -> tuple[str, str | None]:
        if not conversions:
            return key, None
        from transformers.core_model_loading import rename_source_key

        renamings = [each for each in conversions if not _is_converter(each)]
        converters = [each for each in conversions if _is_converter(each)]
        name, pattern = rename_source_key(key, renamings, converters, self.model.base_model_prefix, self.targets)
        return name, pattern

    def _by_name_alone(self, key: str) -> str:
        """From 4.52 to 4.57 a vision-language model is saved under its names of 4.51."""
        table = getattr(self.model, "_checkpoint_conversion_mapping", None) or {}
        prefix = f"{getattr(self.model, 'base_model_prefix', '')}."
        renamed = [re.sub(pattern, replacement, key) for pattern, replacement in table.items()]
        return next(
            (name for name in (key, *renamed, key.removeprefix(prefix), prefix + key) if name in self.targets), key
        )

    def _conversions(self, known: list[Any] | None) -> list[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping

        return copy.deepcopy(list(get_model_conversion_mapping(self.model) if known is None else known))

    def _copy(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        target = self.targets[name]
        if target.is_meta or target.shape != tensor.shape or target.is_floating_point() != tensor.is_floating_point():
            raise RuntimeError(
                f"the saved {name} ({tensor.dtype}, {tuple(tensor.shape)}) doesn't fit the model's "
                f"({target.dtype}, {tuple(target.shape)}, on {target.device})"
            )
        with torch.no_grad():
            return target.copy_(tensor)


def _is_converter(conversion: Any) -> bool:
    return _is_a(conversion, "WeightConverter")


def _is_a(value: Any, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def _in_numeric_order(key: str) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", key)]
