import json
import sys

import pytest
from conftest import ROOT, run

from compatshim import versions
from tools import stacks

# What old_trl_run.py prints on trl 0.8.6 and transformers 4.40.2, without compatshim.
THEN = {
    "sft": [3.8767, 3.1335],
    "packed": [3.7089, 2.9715],
    "dpo": [0.6931, 0.2059],
    "reward": [2.0764, 0.023],
    "kto": [0.5, 0.4387],
    "cpo": [5.3065, 4.1196],
}


@pytest.mark.skipif(not versions.holds("transformers>=5.27"), reason="needs the newest stack")
@pytest.mark.parametrize("release", ["0.28.0", "1.3.0", None], ids=str)  # KTO has another home and form in each
def test_each_trainer_of_an_old_script_has_the_losses_that_it_had(release, tmp_path):
    command = ("-m", "compatshim", "run", "--written-for", "trl==0.8.6", "--", sys.executable)
    path = {"PYTHONPATH": str(stacks.overlay(f"trl=={release}"))} if release else {}
    done = run(sys.executable, *command, ROOT / "tests/old_trl_run.py", cwd=tmp_path, **path)
    now = json.loads(done.stdout.splitlines()[-1])
    assert now == {name: pytest.approx(losses, abs=2e-3) for name, losses in THEN.items()}
