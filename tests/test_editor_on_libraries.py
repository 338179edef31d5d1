"""The hazards of wrapping that only the real libraries show."""

import dataclasses
import importlib
import importlib.util
import pickle
import subprocess
import sys

import pytest

import compatshim
from compatshim import effects
from compatshim.editor import MISSING, Editor, Journal
from compatshim.patches._fields import OldField, accept_old_fields, no_effect
from compatshim.patches._options import accept_old_options

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


class Layer(torch.nn.Linear):
    def forward(self, x):
        return x + 1


def add_one(x):
    return x + 1


def times_ten(original, *args):
    return original(*args) * 10


@pytest.fixture
def editor():
    compatshim.deactivate()  # or the real patches would lie under the test's own
    journal = Journal()
    yield lambda name=__name__: Editor(importlib.import_module(name), journal)
    journal.undo()
    torch._dynamo.reset()
    compatshim.activate()


def test_compile_runs_a_patch_that_speaks_in_one_graph(editor):
    say = effects.announcer("peft.toy")

    def speak(original, *args):
        say("said while tracing")
        return times_ten(original, *args)

    editor().wrap("Layer.forward", speak)
    assert torch.compile(Layer(1, 1), backend="eager", fullgraph=True)(torch.ones(1)).item() == 20


def test_a_mark_neither_breaks_a_graph_nor_has_it_compiled_again(editor, monkeypatch):
    monkeypatch.setattr(effects, "marked", set())
    took_effect, graphs = effects.marker("peft.toy"), []
    editor().wrap("Layer.forward", lambda original, *args: took_effect() or times_ten(original, *args))
    layer = Layer(1, 1)
    compiled = torch.compile(layer, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert [model(torch.ones(1)).item() for model in (compiled, layer, compiled)] == [20] * 3
    assert (len(graphs), effects.marked) == (1, {"peft.toy"})


def test_many_wrappers_do_not_share_one_recompile_limit(editor):
    wrappers = []
    for factor in range(torch._dynamo.config.cache_size_limit + 2):
        Editor(sys.modules[__name__], journal := Journal()).wrap("add_one", lambda f, x, n=factor: f(x) * n)
        wrappers.append(add_one)
        assert torch.compile(add_one, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2 * factor
        journal.undo()
    assert len({id(wrapper.__code__) for wrapper in wrappers}) == len(wrappers)


def test_a_patch_on_forward_survives_mixed_precision_and_unwrapping(editor):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    editor().wrap("Layer.forward", times_ten)
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    model = accelerator.prepare(Layer(1, 1))
    assert model(torch.ones(1)).item() == 20
    assert accelerator.unwrap_model(model, keep_fp32_wrapper=False)(torch.ones(1)).item() == 20
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_patched_function_keeps_its_datasets_fingerprint(editor):
    hasher = pytest.importorskip("datasets.fingerprint").Hasher
    edit = editor("transformers.trainer_utils")
    before = hasher.hash(edit.module.set_seed)
    edit.wrap("set_seed", times_ten)
    assert hasher.hash(edit.module.set_seed) == before


def test_a_served_name_survives_the_package_replacing_itself(editor):
    editor("transformers").fall_back(lambda *name: add_one if name == ("transformers", "RemovedName") else MISSING)
    old = sys.modules["transformers"]
    try:
        assert transformers.utils.direct_transformers_import(old.__path__[0]) is not old
        from transformers import RemovedName
    finally:
        sys.modules["transformers"] = old
    assert RemovedName is add_one and not hasattr(importlib.import_module("transformers.models"), "RemovedName")


def test_a_restored_submodule_works_dotted_and_through_find_spec():
    journal = Journal()
    edit = Editor(sys.modules["transformers"], journal)
    edit.alias_module("transformers.moved", "transformers.trainer_utils")
    edit.fall_back(lambda _, name: importlib.import_module("transformers.moved") if name == "moved" else MISSING)
    assert importlib.util.find_spec("transformers.moved") is not None
    assert transformers.moved.set_seed is transformers.set_seed
    journal.undo()
    assert importlib.util.find_spec("transformers.moved") is None


@dataclasses.dataclass
class EarlierSubclass(transformers.TrainingArguments):
    extra: int = 0


def test_a_restored_field_reaches_subclasses_and_parsers(editor, tmp_path):
    edit = editor("transformers.training_args")
    edit.add("TrainingArguments.removed_option", OldField("removed_option", no_effect("unset", "a test"), "trl 9.9"))
    accept_old_fields(edit, "TrainingArguments")
    accept_old_options(editor("transformers.hf_argparser"))

    @dataclasses.dataclass
    class LaterSubclass(transformers.TrainingArguments):
        extra: int = 0

    for cls in (transformers.TrainingArguments, EarlierSubclass, LaterSubclass):
        parser = transformers.HfArgumentParser(cls)
        (parsed,) = parser.parse_args_into_dataclasses(["--output_dir", str(tmp_path), "--removed_option", "flag"])
        (loaded,) = parser.parse_dict({"output_dir": str(tmp_path), "removed_option": "key"}, allow_extra_keys=True)
        assert (parsed.removed_option, loaded.removed_option, cls(str(tmp_path)).removed_option) == (
            "flag",
            "key",
            "unset",
        )
    assert b"compatshim" not in pickle.dumps(transformers.TrainingArguments("out", removed_option="kept"))


def test_a_lazy_package_that_has_replaced_itself_is_not_kept_alive():
    script = """if True:
        import compatshim, gc, transformers, weakref
        first = weakref.ref(transformers)
        import transformers.processing_utils
        gc.collect()
        assert first() is None
    """
    subprocess.run([sys.executable, "-c", script], check=True)
