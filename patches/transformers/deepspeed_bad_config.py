"""A DeepSpeed config that can't be read fails deep in a JSON or base64 decoder, and the error doesn't name the file."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Name the file and the cause when a DeepSpeed config is malformed.",
    kind="guard",
    when=("transformers>=4.30", "accelerate", "deepspeed"),
    module="transformers.training_args",
    symptom="JSONDecodeError",
    errors=("accelerate/utils/deepspeed.py >> JSONDecodeError",),
    remedy="Correct the config.",
    needs=("torch",),
    ranks=1,
    harness="deepspeed",
)

took_effect = marker(__name__)

SECTIONS = ("zero_optimization", "fp16", "bf16", "optimizer", "scheduler")


def apply(edit: Editor) -> None:
    edit.wrap("TrainingArguments.__post_init__", explain_a_bad_config)


def explain_a_bad_config(original: Original, arguments: Any) -> None:
    try:
        original(arguments)
    except (ValueError, TypeError, AttributeError, OSError):
        given = arguments.deepspeed
        fault = fault_in(given) if given else None
        if fault is None:
            raise
        took_effect()
        name = "" if isinstance(given, dict) or is_inline(given) else f" {given}"
        raise ValueError(f"compatshim: the DeepSpeed config{name} {fault}.") from None


def is_inline(given: object) -> bool:
    return str(given).lstrip().startswith("{")


def fault_in(given: Any) -> str | None:
    try:
        if isinstance(given, dict):
            config = given
        elif is_inline(given):
            config = json.loads(given)
        elif os.path.exists(given) or str(given).endswith(".json"):
            config = json.loads(Path(given).read_text(encoding="utf-8"))
        else:
            return None  # it may be base64
    except OSError as error:
        return f"can't be read: {error.strerror}"
    except UnicodeDecodeError:
        return "is not UTF-8 text; save it as UTF-8"
    except json.JSONDecodeError as error:
        if error.doc.startswith("\ufeff"):
            return "starts with a byte-order mark; save it as UTF-8 without one"
        return f"is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    if not isinstance(config, dict):
        return f"must hold a JSON object, not a {type(config).__name__}"
    wrong = next((name for name in SECTIONS if not isinstance(config.get(name, {}), dict)), None)
    return wrong and f'has "{wrong}": {json.dumps(config[wrong], default=repr)}, where an object belongs'


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof.oracle import each, stopped
    from compatshim.proof.setups import Setup

    path = folder / "ds.json"
    for content, cause in each(
        (b'{\n"zero_optimization": {"stage": 2},\n}', "is not valid JSON"),
        (b"\xef\xbb\xbf{}", "byte-order mark"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"[1]", "must hold a JSON object"),
        (b'{"zero_optimization": 2}', '"zero_optimization": 2'),
    ):
        path.write_bytes(content)
        with stopped(str(path), cause):
            Setup("zero2").arguments(device, folder, deepspeed=str(path))
    with stopped("absent.json", "No such file"):
        Setup("zero2").arguments(device, folder, deepspeed=str(folder / "absent.json"))
