import copy
import json
import pickle

import pytest
import torch
from conftest import ROOT

from compatshim.patches.transformers._watched_count import Use, Watch
from compatshim.proof.launch import Job, launch

PROBE = {"PYTHONPATH": str(ROOT / "tests")}


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    results = tmp_path_factory.mktemp("losses") / "results.json"
    job = Job("loss_probe:run", ranks=2, preload=("loss_probe", "trl.trainer.sft_trainer"))
    outcome = launch(job, {**PROBE, "RESULTS": str(results)}, timeout=300)
    assert outcome.passed, outcome.output
    return json.loads(results.read_text())


def test_every_way_to_write_a_loss_gives_the_update_of_one_large_batch(probed):
    assert len(probed["faults"]) > 10
    assert {name: fault for name, fault in probed["faults"].items() if fault} == {}


def test_the_evaluation_loss_of_a_classifier_does_not_grow_with_the_ranks(probed):
    assert probed["evaluation"] == pytest.approx(1, abs=1e-5)


def test_an_old_override_is_refused_rather_than_trained_unscaled():
    variables = {**PROBE, "COMPATSHIM_DISABLE": "transformers.loss_scaling"}
    outcome = launch(Job("loss_probe:without_scaling"), variables, timeout=300)
    assert "OldLossTrainer.compute_loss takes no num_items_in_batch" in outcome.error


LOSS = torch.tensor(6.0, requires_grad=True)


@pytest.mark.parametrize(
    ("action", "result", "use"),
    [
        (lambda count: count.to(torch.float64).unsqueeze(0).shape, (1,), Use.NONE),
        (lambda count: f"{count:d}", "3", Use.NONE),
        (lambda count: LOSS / count, 2, Use.IN_LOSS),
        (lambda count: LOSS / torch.as_tensor(count, dtype=torch.float32), 2, Use.IN_LOSS),
        (lambda count: LOSS / max(count, 1), 2, Use.IN_LOSS),
        (lambda count: torch.ones(()) * count, 3, Use.UNKNOWN),
        (float, 3, Use.UNKNOWN),
        (lambda count: count.tolist(), 3, Use.UNKNOWN),
        (lambda count: count.cpu().numpy(), 3, Use.UNKNOWN),
        (copy.deepcopy, 3, Use.UNKNOWN),
        (lambda count: b"compatshim" in pickle.dumps(count), False, Use.UNKNOWN),
    ],
)
@pytest.mark.parametrize("count", [3, torch.tensor(3)])
def test_a_watched_count_has_the_plain_value_and_notes_its_use(count, action, result, use):
    watch = Watch()
    assert action(watch.over(count)) == result
    assert watch.use is use
