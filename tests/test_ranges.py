import json
import re

import pytest
from packaging.version import Version

from compatshim import catalog, versions
from compatshim.patch import Patch
from tools import releases
from tools.ranges import edges, record

DATA = json.loads(record.DATA.read_text())
PUBLISHED = {
    "transformers": "4.30.0 4.44.2 4.45.2 4.46.1 4.46.2 4.46.3 4.57.6 5.0.0 5.27.1",
    "peft": "0.4.0 0.6.2 0.7.0 0.22.0",
}


@pytest.fixture
def edges_of(monkeypatch):
    monkeypatch.setattr(releases, "published", lambda library: list(map(Version, PUBLISHED[library].split())))

    def found(*when, needs=()):
        patch = Patch("Mend.", "crash", when, "peft", "fault", "Upgrade.", needs=needs)
        return {edge.name: edge.stack for edge in edges.of_range("peft.made_up", patch)}

    return found


def test_a_closed_range_has_four_edges_each_on_the_stack_of_its_day(edges_of):
    assert edges_of("transformers>=4.46,<5.0") == {
        "last good: transformers==4.45.2": "2024",
        "first bad: transformers==4.46.1": "2024",
        "last bad: transformers==4.57.6": "2025",
        "first good: transformers==5.0.0": "2026",
    }


def test_a_pair_is_run_where_the_other_library_has_its_part_of_the_fault(edges_of):
    assert edges_of("peft<0.7", "transformers>=5") == {
        "last bad: peft==0.6.2": "2026",
        "first good: peft==0.7.0": "2026",
    }


def test_a_range_that_starts_with_support_has_no_lower_edge(edges_of):
    assert edges_of("transformers>=4.31", "peft") == {}


def test_a_release_that_the_reproducer_cannot_use_gets_no_stack(edges_of):
    assert edges_of("peft>=0.7", needs=("peft>=0.7",)) == {
        "last good: peft==0.6.2": "",
        "first bad: peft==0.7.0": "2023",
    }


def test_the_verdicts_say_which_ranges_should_move():
    runs = {
        "last good: peft==1": "broken",
        "first bad: peft==2": "proven",
        "last bad: peft==3": "not needed",
        "first good: peft==4": "not needed",
        "newest, in range: peft==5": "harmful",
        "newest, out of range: peft==5": "inconclusive",
    }
    assert record.moves({"peft.a": {name: {"verdict": verdict} for name, verdict in runs.items()}}) == [
        "peft.a: should grow (last good: peft==1)",
        "peft.a: should shrink (last bad: peft==3)",
        "peft.a: the patch fails (newest, in range: peft==5)",
    ]


def test_the_page_is_up_to_date():
    assert record.PAGE.read_text(encoding="utf-8") == record.render(DATA), "run `make ranges`"


def test_the_page_gives_a_reason_for_every_patch_with_an_edge_that_is_not_run():
    section = record.PAGE.read_text(encoding="utf-8").partition("## Edges that can't be run")[2].partition("##")[0]
    explained = {name for row in section.splitlines() for name in re.findall(r"`(.+?)`", row.partition(" | ")[0])}
    assert explained == {
        patch_id
        for patch_id, runs in DATA.items()
        for name, run in runs.items()
        if record.finding(name, run) == record.NOT_RUN
    }


def test_every_patch_has_a_run_on_the_versions_that_report_calls_tested():
    newest = " ".join(f"{library}=={version}" for library, version in versions.NEWEST_TESTED.items())
    assert [name for name in catalog.files() if not any(edge.endswith(newest) for edge in DATA.get(name, ()))] == []
