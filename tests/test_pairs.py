"""The sweep's tools, and its recorded results."""

import json
import textwrap
from xml.etree import ElementTree

import pytest

from compatshim.conflicts import CONFLICTS
from compatshim.proof.launch import Outcome
from tools.pairs import grid, page, picture, record, smoke
from tools.pairs.source import Import, Source, unconditional_imports

DATA = json.loads(record.DATA.read_text())
RIGHT = {"dpo": [0.693, 0.5]}


def package(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return Source(folder, next(iter(files)).partition("/")[0])


def test_the_static_pass_finds_the_imports_that_are_not_guarded(tmp_path):
    user = '''
        """
        from transformers import InDocstring
        """
        import transformers.plain
        from transformers import (
            Top as Renamed,  # not Commented
        )
        if is_transformers_available():
            from transformers.utils import Installed
        if is_transformers_available("5.0"):
            from transformers import Gated
        try:
            from transformers import Tried
        except ImportError:
            pass
        def later():
            from transformers import Late, Top
    '''
    mentions = package(tmp_path, {"peft/__init__.py": user}).mentions("transformers")
    moments = {str(name): unconditional_imports(files[0]).get(name) for name, files in mentions.items()}
    assert {name: moment for name, moment in moments.items() if moment} == {
        "transformers.plain": "import",
        "transformers.Top": "import",
        "transformers.utils.Installed": "import",
        "transformers.Late": "call",
    }


def test_the_static_pass_finds_what_a_release_defines_and_runs_nothing(tmp_path):
    source = package(
        tmp_path,
        {
            "transformers/__init__.py": """
                raise SystemExit("it ran")
                _import_structure = {"lazy": ["Listed"]}
                if TYPE_CHECKING:
                    from .models import *
                    from .utils import Inner as Aliased
                def function():
                    Local = "Quoted"
            """,
            "transformers/models/__init__.py": "from .llama import *",
            "transformers/models/llama.py": "class Starred:\n    Member = 1",
            "transformers/utils.py": "Inner = 1",
        },
    )
    there, absent = "Listed Starred Aliased function utils", "Local Quoted Member Inner nowhere"
    found = [name for name in f"{there} {absent}".split() if source.provides(Import("transformers", name))]
    assert found == there.split()
    assert not source.provides(Import("transformers.deepspeed", "Inner"))


def test_a_pair_is_accepted_by_requirements_and_by_the_floor_of_an_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(grid.Release, "folder", property(lambda release: tmp_path / str(release)))
    declared = {
        "transformers==9.0": ['accelerate>=9.1,<9.3; extra == "accelerate"', 'accelerate>=9.9; extra == "dev"'],
        "accelerate==9.0": [],
        "accelerate==9.4": [],
        "accelerate==9.5": ["transformers<9"],
    }
    for pin, lines in declared.items():
        package(tmp_path / pin, {"a-1.dist-info/METADATA": "".join(f"Requires-Dist: {line}\n" for line in lines)})
    first, *others = map(grid.Release.of, declared)
    assert [grid.accepted(first, other) for other in others] == [False, True, False]
    with pytest.raises(ValueError, match="is not LIBRARY==VERSION"):
        grid.Release.of("numpy>=2")


@pytest.mark.parametrize(
    ("passed", "output", "result"),
    [
        (True, 'losses: {"dpo": [0.6931, 0.5]}', "trains"),
        (True, 'losses: {"dpo": [1.386, 1.0]}', "wrong"),
        (True, 'losses: {"dpo": [0.693]}', "wrong"),
        (True, 'losses: {"dpo": [0.693, NaN]}', "wrong"),
        (True, "", "fails"),
        (False, "compatshim: something else", "fails"),
        (False, f"compatshim: {CONFLICTS[0].message()}", "guarded"),
    ],
)
def test_a_smoke_run_is_judged_by_its_losses(passed, output, result):
    assert smoke.judge(Outcome(passed, "", output), RIGHT)["result"] == result


def test_the_good_pairs_have_a_plain_loops_losses():
    from compatshim.proof import workloads

    checked = set()
    for name, kinds in DATA["good"].items():
        for kind, losses in kinds.items():
            right = workloads.plain_losses(kind, idle_steps=int("deepspeed==0.12" in name))
            assert workloads.same(losses, right), (name, kind)
            checked.add(kind)
    assert checked == {"trainer", "sft", "dpo", "zero2", "zero3"}


def test_the_recorded_pairs_train_or_get_the_guard():
    results = [run["with"]["result"] for run in DATA["smoke"].values()]
    assert len(results) >= 60 and {grid.axis_of(name) for name in DATA["smoke"]} == set(grid.AXES)
    assert set(results) <= {"trains", "guarded"} and results.count("trains") >= 0.95 * len(results)
    for run in DATA["smoke"].values():
        assert run["with"]["result"] == "trains" or any(row.cause in run["with"]["note"] for row in CONFLICTS)


def test_the_page_and_the_picture_show_the_data():
    drawn = page.PICTURE.read_text(encoding="utf-8")
    assert page.PAGE.read_text(encoding="utf-8") == page.render(DATA), "run `python -m tools.pairs.page`"
    assert drawn == picture.draw(DATA), "run `python -m tools.pairs.page`"
    marks = [
        (mark[0].text, mark.get("href")) for mark in ElementTree.fromstring(drawn).iterfind(".//{*}use") if len(mark)
    ]
    runs = [(name, f"#{run[side]['result']}") for name, run in DATA["smoke"].items() for side in ("without", "with")]
    assert sorted(marks) == sorted(runs)
