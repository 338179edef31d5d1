from __future__ import annotations

import importlib

from compatshim.editor import Editor, Journal


def editor(module_name: str) -> Editor:
    return Editor(importlib.import_module(module_name), Journal())
