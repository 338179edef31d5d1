"""A hand-written accelerate loop that prepares its model twice, checked against a plain loop."""

from __future__ import annotations

import contextlib

from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin

from compatshim.proof import models, oracle, reentry
from compatshim.proof.setups import Setup, own_share, zero_config

WAYS = ("the original", "the wrapper", "after a failed step")


def check(setup: Setup, again: str, device: str) -> None:
    batches = reentry.batches()
    right = oracle.plain_loop(setup.model(), batches, models.causal_loss)
    setup.start()
    if setup.mode.startswith("zero"):
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=zero_config(int(setup.mode[-1]))))
    else:
        accelerator = Accelerator(cpu=device == "cpu")
    model = setup.model()
    reentry.starve(model, "backward", device)
    optimizer = oracle.sgd(model)
    wrapper, wrapped_optimizer = accelerator.prepare(model, optimizer)
    layout = [type(module) for module in wrapper.modules()]
    if again == "after a failed step":  # as under find_executable_batch_size
        with contextlib.suppress(RuntimeError):
            accelerator.backward(models.causal_loss(wrapper, models.tokens(4).to(device)))
        del wrapper, wrapped_optimizer
        accelerator.free_memory()
        model.zero_grad()
    if again == "the wrapper":
        model, optimizer = wrapper, wrapped_optimizer
    wrapper, wrapped_optimizer = accelerator.prepare(model, optimizer)
    setup.assert_wraps(wrapper)
    assert [type(module) for module in wrapper.modules()] == layout, "the model was wrapped a second time"
    for batch in batches:
        accelerator.backward(models.causal_loss(wrapper, own_share(batch, device)))
        wrapped_optimizer.step()
        wrapped_optimizer.zero_grad()
    right.assert_matched_by(wrapper)
