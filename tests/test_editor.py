"""The hazards of wrapping, on plain Python."""

import copy
import inspect
import pickle
import sys
import types

import pytest

from compatshim.editor import Editor, Journal

SOURCE = """
def double(x, factor=2):
    "Doubles."
    return x * factor

class Base:
    def method(self): return 1
    def forward(self, x): return x
    @staticmethod
    def static(): return 1
    @classmethod
    def named(cls): return cls.__name__
    @property
    def value(self): return self._value
    @value.setter
    def value(self, value): self._value = value

class Child(Base): pass
"""


def twice(original, *args, **kwargs):
    return original(*args, **kwargs) * 2


@pytest.fixture
def journal():
    journal = Journal()
    yield journal
    journal.undo()


@pytest.fixture
def edit(tmp_path, monkeypatch, journal):
    (tmp_path / "subject.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield Editor(__import__("subject"), journal)
    del sys.modules["subject"]


def test_the_wrapper_is_a_real_function_that_pickles_and_copies(edit):
    edit.wrap("double", twice)
    function = edit.module.double
    assert type(function) is types.FunctionType and function(1) == 4
    assert (function.__doc__, str(inspect.signature(function))) == ("Doubles.", "(x, factor=2)")
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    assert b"compatshim" not in pickle.dumps(function)


def test_descriptors_keep_their_kind(edit, journal):
    before = dict(vars(edit.module.Base))
    for name in ("method", "static", "named", "value"):
        edit.wrap(f"Base.{name}", twice)
    child = edit.module.Child()
    child.value = 3
    assert (child.method(), child.static(), child.named(), child.value) == (2, 2, "ChildChild", 6)
    journal.undo()
    assert dict(vars(edit.module.Base)) == before


def test_an_inherited_method_is_wrapped_for_the_subclass_alone(edit, journal):
    second = Journal()
    edit.wrap("Child.method", twice)
    Editor(edit.module, second).wrap("Child.method", twice)
    assert (edit.module.Base().method(), edit.module.Child().method()) == (1, 4)
    journal.undo()
    assert edit.module.Child().method() == 2
    second.undo()
    assert "method" not in vars(edit.module.Child)


def test_a_method_takes_each_hook_once(edit):
    for hook in (twice, twice, lambda original, self: original(self) + 1):
        edit.wrap("Base.method", hook)
    assert edit.module.Base().method() == 3


def test_forward_keeps_its_signature_without_wrapped(edit):
    edit.wrap("Base.forward", twice)
    assert not hasattr(edit.module.Base.forward, "__wrapped__")
    assert str(inspect.signature(edit.module.Base().forward)) == "(x)"


def test_a_class_is_not_a_function(edit):
    with pytest.raises(TypeError, match="Base is a type"):
        edit.wrap("Base", twice)


@pytest.mark.parametrize("name", ["torch.nn.functional", "torch.utils.checkpoint"])
def test_places_where_compiled_code_loses_a_patch_are_refused(name, journal):
    module = types.ModuleType(name)
    module.relu = abs
    with pytest.raises(ValueError, match="can't be patched"):
        Editor(module, journal).wrap("relu", twice)


def test_a_replaced_table_follows_its_imported_name_and_no_other(edit, journal, monkeypatch):
    importer = types.ModuleType("importer")
    importer.TABLE = importer.unrelated = edit.module.TABLE = None
    monkeypatch.setitem(sys.modules, "importer", importer)
    Editor(edit.module, journal, late=True).replace("TABLE", ["filled"])
    assert (importer.TABLE, importer.unrelated) == (["filled"], None)
    journal.undo()
    assert importer.TABLE is edit.module.TABLE is None
