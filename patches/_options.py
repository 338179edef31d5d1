"""Lets an HfArgumentParser take the removed fields of its dataclasses, from a command line, JSON or YAML."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from compatshim import callers
from compatshim.patch import Editor, Mark, Original

from ._fields import OldField, old_fields
from ._shadow import shadowed

# trl's configs have gained it, and many scripts have one of their own.
SHARED = "trust_remote_code"


def accept_old_options(edit: Editor) -> None:
    edit.wrap("HfArgumentParser._parse_dataclass_field", functools.partial(add_a_shared_option_once, edit.took_effect))
    edit.wrap("HfArgumentParser.parse_known_args", add_the_old_options_given)
    edit.wrap("HfArgumentParser.parse_args_into_dataclasses", parse_command_line)
    edit.wrap("HfArgumentParser.parse_dict", parse_mapping)


def add_a_shared_option_once(took_effect: Mark, original: Original, parser: Any, field: dataclasses.Field[Any]) -> None:
    taken = parser._option_string_actions.get(f"--{field.name}")
    if taken is None or field.name != SHARED:
        original(parser, field)
    else:  # without the option, each dataclass keeps its own default
        took_effect()
        taken.default, taken.required = argparse.SUPPRESS, False


def add_the_old_options_given(original: Original, parser: Any, args: Any = None, namespace: Any = None) -> Any:
    words = list(sys.argv[1:] if args is None else args)
    add_options(parser, (word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")))
    return original(parser, words, namespace)


def add_options(parser: Any, names: Iterable[str]) -> None:
    """Only those that are given, so that the help and the abbreviations stay as they are."""
    fields = _offered(parser)
    for name in names:
        negated = name not in fields and name.startswith("no_")
        field = fields.get(name[3:] if negated else name)
        if field is None or f"--{name}" in parser._option_string_actions or (negated and field.old.default is not True):
            continue
        how: dict[str, Any] = {"type": field.old.kind}
        if field.old.kind is bool:
            how = {"action": "store_false"} if negated else {"type": _truth, "nargs": "?", "const": True}
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*flags, dest=field.name, default=argparse.SUPPRESS, **how)
        vars(parser).setdefault("_old_options", set()).add(field.name)


def parse_command_line(original: Original, parser: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """With no dataclasses to fill, the original gives the bare values."""
    fields, dataclass_types = _offered(parser), list(parser.dataclass_types)
    if not fields and sum(SHARED in _keys(cls) for cls in dataclass_types) < 2:
        return tuple(original(parser, *args, **kwargs))
    with shadowed(parser, "dataclass_types", Hidden(dataclass_types)):
        rest = list(original(parser, *args, **kwargs))
    namespace = rest.pop(0) if rest and isinstance(rest[0], argparse.Namespace) else argparse.Namespace()
    old = {name: fields[name] for name in vars(parser).get("_old_options", ()) if name in namespace}
    built = _build(dataclass_types, vars(namespace), old)
    for name in set(old).union(*map(_keys, dataclass_types)):
        vars(namespace).pop(name, None)
    return (*built, *([namespace] if vars(namespace) else []), *rest)


def parse_mapping(original: Original, parser: Any, args: Any, *more: Any, **kwargs: Any) -> tuple[Any, ...]:
    old = {name: field for name, field in _offered(parser).items() if isinstance(args, Mapping) and name in args}
    if not old:
        return tuple(original(parser, args, *more, **kwargs))
    known, bare = set(old).union(*map(_keys, parser.dataclass_types)), copy.copy(parser)
    bare.dataclass_types = []
    original(bare, {name: value for name, value in args.items() if name not in known}, *more, **kwargs)
    return _build(parser.dataclass_types, args, old)


class Hidden(list[type]):
    """Empty for the parser's own loop."""

    def __init__(self, real: list[type]) -> None:
        self.real = real


def _build(dataclass_types: list[type], values: Mapping[str, Any], old: dict[str, OldField]) -> tuple[Any, ...]:
    for field in old.values():
        field.admit(callers.Use(by_script=True, probing=False))
    wanted = (_keys(cls) | (old.keys() & old_fields(cls).keys()) for cls in dataclass_types)
    built = tuple(cls(**{k: v for k, v in values.items() if k in keys}) for cls, keys in zip(dataclass_types, wanted))
    for instance in built:
        if SHARED in values and SHARED in old_fields(type(instance)):
            vars(instance)[SHARED] = values[SHARED]
    return built


def _offered(parser: Any) -> dict[str, OldField]:
    """The removed fields, except those that one of the dataclasses has for itself."""
    dataclass_types = getattr(parser.dataclass_types, "real", parser.dataclass_types)
    owned = set().union(*map(_keys, dataclass_types))
    return {name: field for cls in dataclass_types for name, field in old_fields(cls).items() if name not in owned}


def _keys(cls: type) -> set[str]:
    return {field.name for field in dataclasses.fields(cls) if field.init}


def _truth(text: str) -> bool:
    if text.lower() not in ("yes", "true", "t", "y", "1", "no", "false", "f", "n", "0"):
        raise argparse.ArgumentTypeError(f"'{text}' is neither true nor false")
    return text.lower() in ("yes", "true", "t", "y", "1")
