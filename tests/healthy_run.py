"""Run by test_no_harm.py on two ranks: trains, saves and resumes in ways that have no fault, and digests every file."""

import hashlib
import json
import os
from pathlib import Path

import torch

from compatshim.proof import oracle, reentry
from compatshim.proof.setups import Setup


def run(device, folder):
    digests = {}
    for index, (mode, lora) in enumerate(json.loads(os.environ["SETUPS"])):
        setup, output = Setup(mode, lora=lora), folder / str(index)
        settings = {"optim": "adamw_torch", "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2}
        for checkpoint in (None, str(output / "checkpoint-2")):
            arguments = setup.arguments(device, output, max_steps=3, **settings)
            os.environ["FSDP_STATE_DICT_TYPE"] = "SHARDED_STATE_DICT"  # FSDP1 can't offload a full one from a CPU
            trainer = reentry.InOrderTrainer(setup.model(attention_dropout=0.1), arguments)
            trainer.train(resume_from_checkpoint=checkpoint)
            weights = torch.cat([value.flatten() for value in oracle.weights(trainer.model).values()])
            digests[f"{setup}, resumed: {bool(checkpoint)}"] = [
                trainer.losses(),
                hashlib.sha256(weights.numpy()).hexdigest(),
            ]
    torch.distributed.barrier()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        content = path.read_bytes()
        assert b"compatshim." not in content, f"{path} names a compatshim type"
        if path.suffix == ".safetensors":
            digests[str(path.relative_to(folder))] = hashlib.sha256(content).hexdigest()
    if torch.distributed.get_rank() == 0:
        Path(os.environ["DIGESTS"]).write_text(json.dumps(digests))
