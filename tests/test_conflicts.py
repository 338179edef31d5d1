"""The guard for pairs that can't be patched, and the names that are lent to those that can."""

import json

import pytest
from conftest import one_line
from packaging.requirements import Requirement

from compatshim import versions
from compatshim.conflicts import CONFLICTS

CURE = 'pip install "torch>=2.6"'


@pytest.fixture
def clash(empty):
    empty.library("torch", "2.4.1+cu121")
    empty.library("transformers", "4.52.4")
    return empty


@pytest.mark.parametrize("imports", ["compatshim, torch, transformers", "transformers, torch, compatshim"])
def test_one_line_has_both_versions_and_the_cure_and_the_job_goes_on(clash, imports):
    done = clash.python(f"import {imports}; compatshim.activate(strict=True); print(transformers.greet('a'))")
    assert one_line(done.stderr).startswith("compatshim: transformers 4.52.4 and torch 2.4.1+cu121 don't work together")
    assert done.stderr.endswith(f"{CURE}\n") and done.stdout == "hello a\n"


def test_it_comes_before_an_import_that_fails(clash):
    clash.write("transformers/core.py", "raise ImportError('no DTensor')")
    lines = clash.python("import compatshim, transformers", check=False).stderr.splitlines()
    assert lines[0].endswith(CURE) and lines[-1] == "ImportError: no DTensor"


def test_only_the_worst_cause_is_told(clash):
    clash.library("transformers", "5.20.0")
    assert "so old a torch" in one_line(clash.python("import compatshim, transformers").stderr)


def test_the_report_shows_the_same(clash):
    told = clash.python("import compatshim, transformers").stderr.removeprefix("compatshim: ").strip()
    assert json.loads(clash.cli("report", "--json").stdout)["conflicts"] == [told]
    table = clash.cli("report").stdout
    assert told in " ".join(table.split()) and f"\nRun: {CURE}\n" in table


def test_nothing_is_said_without_cause(clash):
    assert clash.python("import compatshim, torch").stderr == ""
    assert clash.python("import compatshim, transformers", COMPATSHIM="off").stderr == ""
    assert clash.python("import compatshim, transformers", RANK="1").stderr == ""
    clash.library("torch", "2.6.0a0+nv25.01")
    assert clash.python("import compatshim, transformers").stderr == ""
    assert json.loads(clash.cli("report", "--json").stdout)["conflicts"] == []


@pytest.mark.parametrize("conflict", CONFLICTS, ids=lambda conflict: f"{conflict.user} {conflict.used}")
def test_the_cure_leads_into_no_other_conflict(conflict):
    cure = Requirement(conflict.cure)
    (floor,) = cure.specifier
    ranges = [
        versions.split(side)
        for row in CONFLICTS
        if row.libraries == conflict.libraries
        for side in (row.user, row.used)
    ]
    assert cure.name in conflict.libraries and floor.operator == ">="
    assert not any(versions.satisfies(floor.version, specifier) for name, specifier in ranges if name == cure.name)


@pytest.fixture
def lent(empty):
    """A toy peft imports the cache classes from a toy transformers that has none."""
    empty.real_patches()
    empty.write("transformers/__init__.py", '__version__ = "4.33.0"')
    empty.write("peft/__init__.py", '__version__ = "0.14.0"\nfrom transformers import Cache, DynamicCache')
    return empty


def test_a_placeholder_matches_nothing_and_raises_when_used(lent):
    done = lent.python("""
        import compatshim, peft, typing
        typing.Optional[peft.Cache]
        assert not any(isinstance(value, peft.Cache) for value in (None, (), {}, object(), peft.DynamicCache))
        class Own(peft.DynamicCache): ...
        for use in (peft.DynamicCache, lambda: peft.DynamicCache.from_legacy_cache, Own):
            try:
                use()
            except Exception as error:
                print(error)
    """)
    told = "transformers.DynamicCache is really needed here, and transformers 4.33.0 lacks it."
    assert done.stdout.splitlines() == [f'{told} Run: pip install "transformers>=4.36"'] * 3


def test_a_name_is_lent_neither_to_a_script_nor_to_a_probe(lent):
    lent.write("peft/probe.py", "try:\n    from transformers import Cache\nexcept ImportError:\n    Cache = None")
    done = lent.python(
        "import compatshim, peft.probe; print(peft.probe.Cache); from transformers import Cache", check=False
    )
    assert done.stdout == "None\n" and "cannot import name 'Cache'" in done.stderr
