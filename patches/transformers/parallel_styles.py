"""transformers 4.52 checks every model's tensor-parallel plan against a table that is `None` before torch 2.5.

Only the check gets the names. Tensor parallelism itself stays refused on such a torch.
"""

from __future__ import annotations

from pathlib import Path

from compatshim.patch import Editor, NotNeeded, Patch, marker

from .._noticed import noticed

PATCH = Patch(
    summary="Build a model with transformers 4.52 on torch 2.3 and 2.4.",
    kind="crash",
    when=("transformers>=4.52.3,<4.53", "torch>=2.3,<2.5"),
    module="transformers.modeling_utils",
    symptom="argument of type 'NoneType' is not iterable",
    errors=("ALL_PARALLEL_STYLES|in post_init >> argument of type 'NoneType' is not iterable",),
    remedy="Upgrade to transformers 4.53 or torch 2.5.",
    upstream=("huggingface/transformers#38935", "hiyouga/LlamaFactory#8397"),
    needs=("accelerate", "peft", "transformers>=4.52.3"),  # 4.52.2 imports no model on such a torch
)

took_effect = marker(__name__)

SHARDED = ("colwise", "rowwise", "colwise_rep", "rowwise_rep", "gather", "replicate", "sequence_parallel")
LOCAL = ("local", "local_colwise", "local_rowwise", "local_packed_rowwise")


def apply(edit: Editor) -> None:
    if edit.has("ALL_PARALLEL_STYLES"):
        raise NotNeeded("the table of styles is there")
    edit.replace("ALL_PARALLEL_STYLES", noticed(SHARDED + LOCAL, took_effect))


def reproduce(device: str, folder: Path) -> None:
    from transformers import LlamaForCausalLM

    from compatshim.proof import models, oracle, workloads

    trainer = workloads.trainer("trainer", device, folder)
    trainer.train()
    assert workloads.same(workloads.logged(trainer), workloads.plain_losses("trainer")[: workloads.STEPS])
    if not PATCH.in_range:
        return
    with oracle.stopped("Unsupported tensor parallel style"):
        models.llama(base_model_tp_plan={"layers.*.mlp.up_proj": "sideways"})
    with oracle.stopped("torch>=2.5"):
        LlamaForCausalLM.from_pretrained(folder / "base", tp_plan="auto")
