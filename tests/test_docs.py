import json
import re

import pytest
from conftest import ROOT

from compatshim import catalog
from tools import matrix, patch_table
from tools.error_texts import spelled_out

DATA = json.loads(patch_table.DATA.read_text())


def test_the_patch_table_is_up_to_date():
    assert patch_table.PAGE.read_text() == patch_table.render(DATA), "run `make docs`"


def test_the_recorded_matrix_proves_every_patch():
    assert matrix.shortfalls({name: stack["results"] for name, stack in DATA.items()}, list(catalog.files())) == []


def test_the_matrix_fails_on_a_bad_verdict_and_on_an_unproven_patch():
    problems = matrix.shortfalls(
        {"2026": {"peft.zero_load": {"verdict": "harmful", "note": "why"}}}, ["peft.zero_load"]
    )
    assert {"peft.zero_load is harmful on 2026: why", "peft.zero_load is proven on no stack"} <= set(problems)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda path: path.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_an_error_pattern_is_spelled_out_for_searching():
    signature = r"frame|other >> (Seq2Seq)?Trainer.f\(\) got '(a|load_in_[48]bit)'|no \w+ in {names:trl.*}\b"
    assert set(spelled_out(signature)) == {
        *(
            f"{kind}Trainer.f() got '{name}'"
            for kind in ("Seq2Seq", "")
            for name in ("a", "load_in_4bit", "load_in_8bit")
        ),
        "no … in NAME",
    }
