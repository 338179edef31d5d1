import json

import pytest
from conftest import one_line

from compatshim import catalog, trigger


def test_it_works_with_no_library_installed(empty):
    empty.real_patches()
    report = json.loads(empty.cli("report", "--json").stdout)
    assert report["libraries"] == dict.fromkeys(trigger.LIBRARIES)
    assert {patch["id"]: patch["state"] for patch in report["patches"]} == dict.fromkeys(
        catalog.files(), "not installed"
    )
    assert f"0 of {len(catalog.files())} patches apply here." in empty.cli("report").stdout


def test_the_table_is_aligned_fits_100_columns_and_starts_with_what_applies(empty):
    empty.real_patches()
    for name, version in (("peft", "0.13.2"), ("torch", "2.5.0a0+872d972e41.nv24.08"), ("trl", "a" * 150)):
        empty.write(f"{name}/__init__.py", f'__version__ = "{version}"\nraise SystemExit("imported")')
    output = empty.cli("report").stdout
    assert max(map(len, output.splitlines())) <= 100
    header, *rows = output.split("\n\n")[1].splitlines()
    states = [row[header.index("STATE") : header.index("WHAT")].rstrip() for row in rows if not row.startswith(" ")]
    assert list(dict.fromkeys(states)) == ["ready", "opt-in", "unknown version", "not needed", "not installed"]


def test_json_gives_the_reason(toy):
    toy.library(version="0.9")
    (patch,) = json.loads(toy.cli("report", "--json").stdout)["patches"]
    assert (patch["id"], patch["state"], patch["reason"]) == ("peft.shout", "not needed", "peft 0.9 is not >=1")


@pytest.mark.parametrize(
    "arguments", [["reprot"], ["report", "--jsno"], ["verify", "--jobs", "0"], ["run"], ["run", "--"]]
)
def test_a_usage_error_is_one_line(empty, arguments):
    done = empty.cli(*arguments, check=False)
    assert done.returncode == 2 and one_line(done.stderr).startswith("compatshim: ")


def test_it_flags_a_version_that_is_newer_than_any_tested(toy):
    toy.library(version="99.0")
    assert list(json.loads(toy.cli("report", "--json").stdout)["newer_than_tested"]) == ["peft"]
    assert "99.0, newer than any tested" in toy.cli("report").stdout
