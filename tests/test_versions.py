import json
import random

import pytest
from conftest import one_line
from packaging.specifiers import SpecifierSet

from compatshim import versions


@pytest.mark.parametrize(
    "version", ["2.5.0a0+872d972e41.nv24.08", "2.5.0.dev0", "2.5.0rc1", "2.5.0+cpu", "2.5.0.post1"]
)
def test_builds_count_as_their_release(version):
    assert versions.satisfies(version, ">=2.5") and versions.satisfies(version, "==2.5.0")
    assert not versions.satisfies(version, "<2.5")


def test_a_range_means_what_it_means_to_pip():
    pick = random.Random(0)

    def release():
        return ".".join(str(pick.choice([0, 0, 1, 9, 10])) for _ in range(pick.randint(1, 4)))

    def clause():
        comparison = pick.choice(["<", "<=", "==", "!=", ">=", ">"])
        return comparison + release() + (pick.choice(["", ".*"]) if comparison in ("==", "!=") else "")

    for _ in range(2000):
        version, specifier = release(), ",".join(clause() for _ in range(pick.randint(0, 2)))
        assert versions.satisfies(version, specifier) == (version in SpecifierSet(specifier)), (version, specifier)
    with pytest.raises(ValueError, match="not a comparison"):
        versions.satisfies("1.0", "~=1.0")


def test_every_version_is_on_exactly_one_side_of_an_edge():
    pick = random.Random(0)
    for _ in range(300):
        release, edge = (tuple(pick.randrange(12) for _ in range(3)) for _ in range(2))
        version = ".".join(map(str, release)) + pick.choice(["", ".dev0", "a0+git1", "+cu121", "rc2", ".post1"])
        bound = ".".join(map(str, edge))
        assert versions.satisfies(version, f"<{bound}") == (release < edge) != versions.satisfies(version, f">={bound}")


@pytest.mark.parametrize(
    ("when", "state"),
    [
        (("peft>=1", "trl<3"), "ready"),
        (("peft<1 or trl>=2",), "ready"),
        (("peft<1 or trl<2",), "not needed"),
        (("peft<1 or deepspeed",), "not needed"),
        (("peft<1", "deepspeed"), "not installed"),
    ],
)
def test_conditions(toy, when, state):
    toy.library("trl", "2.0")
    toy.patch(when=when)
    assert toy.states("import compatshim") == {"peft.shout": state}


def detected(sandbox, **variables):
    report = json.loads(sandbox.cli("report", "--json", **variables).stdout)
    return report["libraries"]["peft"], report["patches"][0]["state"]


def metadata(sandbox, version):
    sandbox.write(f"peft-{version}.dist-info/METADATA", f"Name: peft\nVersion: {version}\n")


def test_a_checkout_ahead_of_site_packages_wins(toy):
    metadata(toy, "1.0")
    toy.write("checkout/peft/__init__.py", '__version__ = "0.5.dev0"')
    assert detected(toy, PYTHONPATH=str(toy.site / "checkout")) == ("0.5.dev0", "not needed")


def test_stale_and_duplicate_metadata_lose_to_the_source(toy):
    toy.write("peft.egg-info/PKG-INFO", "Name: peft\nVersion: 0.1\n")
    metadata(toy, "0.2")
    metadata(toy, "0.3")
    assert detected(toy) == ("1.0", "ready")


def test_the_sibling_metadata_serves_when_the_source_states_none(toy):
    toy.write("peft/__init__.py", "__version__ = version('peft')")
    metadata(toy, "1.2")
    (toy.site / "peft-0.9.dist-info").mkdir()
    assert detected(toy) == ("1.2", "ready")
    metadata(toy, "1.3")
    assert detected(toy) == (None, "unknown version")


def test_a_checkout_may_keep_its_version_in_a_file(toy):
    for path, text in (("peft/__init__.py", ""), ("VERSION", "1.5.dev0\n"), ("pyproject.toml", "")):
        toy.write(f"checkout/{path}", text)
    assert detected(toy, PYTHONPATH=str(toy.site / "checkout")) == ("1.5.dev0", "ready")


def test_a_users_own_file_is_not_the_library(toy):
    metadata(toy, "1.0")
    (toy.folder / "peft.py").write_text('__version__ = "1.0"')
    assert detected(toy) == (None, "unknown version")


def test_a_folder_of_configs_is_not_the_library(empty):
    empty.patch()
    (empty.folder / "peft").mkdir()
    assert detected(empty) == (None, "not installed")


def test_an_unreadable_version_gets_one_line_and_no_patch(toy):
    toy.library(version="nightly")
    toy.patch("peft.second")
    done = toy.python("import compatshim, peft; print(peft.greet('a'))")
    assert done.stdout == "hello a\n" and "unreadable version 'nightly'" in one_line(done.stderr)
