import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ROOT

from compatshim.proof.launch import Job, launch


@pytest.mark.parametrize(
    ("harness", "setups"),
    [
        ("fsdp", [("ddp", False), ("ddp", True), ("fsdp1", False), ("fsdp2", False)]),
        ("deepspeed", [("zero1", True), ("zero2", False), ("zero2", True), ("zero3", False)]),
    ],
)
def test_a_healthy_run_is_bit_identical_and_saves_nothing_of_ours(harness, setups, tmp_path):
    def digests(switch):
        variables = {"COMPATSHIM": switch, "SETUPS": json.dumps(setups), "DIGESTS": str(tmp_path / switch)}
        job = Job("healthy_run:run", ranks=2, harness=harness, preload=("transformers.trainer",))
        outcome = launch(job, {**variables, "PYTHONPATH": str(ROOT / "tests")}, timeout=300)
        assert outcome.passed and "compatshim:" not in outcome.output, outcome.output
        assert outcome.took_effect == ()
        return json.loads((tmp_path / switch).read_text())

    with ThreadPoolExecutor(2) as pool:
        bare, patched = pool.map(digests, ("off", "on"))
    assert patched == bare and len(bare) >= 2 * len(setups)


def test_a_script_for_todays_libraries_is_bit_identical_eager_and_compiled(tmp_path):
    def digests(switch):
        variables = {"COMPATSHIM": switch, "DIGESTS": str(tmp_path / switch), "PYTHONPATH": str(ROOT / "tests")}
        outcome = launch(Job("modern_run:run"), variables, timeout=300)
        assert outcome.passed and "compatshim:" not in outcome.output, outcome.output
        return json.loads((tmp_path / switch).read_text())

    with ThreadPoolExecutor(2) as pool:
        bare, patched = pool.map(digests, ("off", "on"))
    assert patched == bare and len(bare) == 5
