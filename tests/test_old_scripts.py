import json
import sys

import pytest
from conftest import ROOT, run

from compatshim import versions
from tools import removed_table, surface

REMOVED = json.loads(surface.DATA.read_text())
on_the_newest = pytest.mark.skipif(not versions.holds("transformers>=5.27"), reason="needs the newest stack")


@pytest.mark.parametrize(
    ("part", "owner"), [(part, owner) for part in ("fields", "keywords") for owner in REMOVED[part]]
)
def test_every_removed_field_and_keyword_is_classified(part, owner):
    classified = removed_table.classified()[part].get(owner, {})
    assert set(" ".join(REMOVED[part][owner].values()).split()) - classified.keys() == set()
    assert all(old.note or old.instead for old in classified.values())


def test_the_page_is_up_to_date():
    assert removed_table.PAGE.read_text() == removed_table.render(), "run `make docs`"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    code = "import compatshim, runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    done = run(sys.executable, "-c", code, ROOT / "tests/old_script_probe.py", cwd=folder, PYTHONPATH=str(ROOT))
    return json.loads(done.stdout.splitlines()[-1])


@on_the_newest
def test_a_script_that_only_probes_sees_todays_libraries_and_is_not_old(seen):
    assert seen["probes that found something"] == []
    assert not seen["old after probing"] and seen["old after a use"]


@on_the_newest
def test_every_removed_name_is_served_or_refused_with_its_last_release(seen):
    assert seen["names"] == {}


@on_the_newest
def test_every_removed_field_is_kept_or_refused_with_its_last_release(seen):
    assert len(seen["fields"]) > 80 and [name for name, good in seen["fields"].items() if not good] == []
