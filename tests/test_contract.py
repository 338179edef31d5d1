"""What must hold for every patch. `make matrix` runs this on each stack, so that each patch is in range somewhere."""

import ast
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ROOT, run
from packaging.requirements import Requirement

from compatshim import catalog, trigger, versions

PATCHES = catalog.declarations()
every_patch = pytest.mark.parametrize("patch_id", PATCHES)


@every_patch
def test_the_declaration_is_complete(patch_id):
    patch = PATCHES[patch_id]
    assert patch_id.partition(".")[0] in (*trigger.LIBRARIES, trigger.HUB) and len(patch_id) <= 40
    assert patch.summary.endswith(".") and patch.remedy.endswith(".") and all(patch.symptoms)
    requirements = [Requirement(text) for condition in patch.when + patch.needs for text in condition.split(" or ")]
    assert all(versions.CLAUSE.fullmatch(str(clause)) for wanted in requirements for clause in wanted.specifier)
    assert patch.kind != "opt-in" or patch.cost
    assert all(re.fullmatch(r"[\w.-]+/[\w.-]+#\d+", thread) for thread in patch.upstream)
    assert patch.harness not in ("fsdp", "deepspeed") or patch.kind == "guard" or patch.ranks == 2


@every_patch
def test_the_file_is_what_its_declaration_says(patch_id):
    module = catalog.load(patch_id)
    assert PATCHES[patch_id] == module.PATCH and module.__doc__
    assert catalog.gate(catalog.files()[patch_id]) == tuple(
        getattr(module.PATCH, name) for name in catalog.Gate._fields
    )
    assert callable(module.apply) and callable(module.reproduce)
    assert module.PATCH.kind != "silent" or "say(" in catalog.files()[patch_id].read_text()


@pytest.mark.parametrize("path", sorted((ROOT / "patches").rglob("*.py")), ids=lambda path: path.name)
def test_the_rules_for_a_patch(path):
    source = path.read_text()
    fix = source.partition("\ndef reproduce(")[0]  # a reproducer may load the model code that it has just written
    assert not re.search(r"trust_remote_code\W*=\s*True|resolve_trust_remote_code", fix)
    assert not re.search(r"weights_only\s*=\s*False|add_safe_globals|getsource\(", source)
    for node in ast.walk(ast.parse(source)):
        assert not (isinstance(node, ast.Name) and node.id in ("exec", "eval"))
        if isinstance(node, ast.ImportFrom) and (node.level or "patches" in node.module):
            imported = [node.module] if node.module else [alias.name for alias in node.names]
            assert all(name.startswith("_") for name in imported), "a patch may import helpers, but no other patch"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    modules = [
        name for patch in PATCHES.values() if not versions.refusal(patch.when) for name in (patch.module, *patch.also)
    ]

    def probe(order):
        folder = tmp_path_factory.mktemp(order)
        done = run(sys.executable, ROOT / "tests/contract_probe.py", order, *modules, cwd=folder, COMPATSHIM_ENABLE="*")
        assert "compatshim:" not in done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(("before", "after"), pool.map(probe, ("before", "after"))))


@every_patch
def test_it_makes_the_same_changes_in_any_order_and_alone(seen, patch_id):
    before, after = (seen[order]["patches"][patch_id] for order in ("before", "after"))
    refusal = versions.refusal(PATCHES[patch_id].when)
    assert (before["state"], after["state"]) == ((refusal.state,) * 2 if refusal else ("active", "late"))
    assert set(before["changes"]) == set(after["changes"]) == set(seen["after"]["alone"][patch_id])
    assert {change for change in before["changes"] if not change.startswith("+")} <= seen["before"]["wrapped"].keys()
    assert bool(before["changes"]) == (refusal is None) or versions.refusal(PATCHES[patch_id].needs)


def test_late_activation_reaches_every_binding(seen):
    assert seen["after"]["wrapped"] == seen["before"]["wrapped"] != {}


@pytest.mark.parametrize("order", ["before", "after"])
def test_activating_twice_changes_nothing_and_deactivating_leaves_nothing(seen, order):
    assert seen[order]["wrapped_again"] == seen[order]["wrapped"]
    assert seen[order]["left_over"] == {}


def test_the_patches_import_no_further_library_module(seen):
    assert seen["before"]["modules"] == seen["after"]["modules"]
