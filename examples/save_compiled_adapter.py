"""Train a LoRA adapter through torch.compile, save it and load it. peft silently loses the adapter on the way.

python examples/save_compiled_adapter.py
"""

import sys
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model


def base_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8))


def loss_of(network: torch.nn.Module) -> torch.Tensor:
    return torch.nn.functional.mse_loss(network(torch.eye(8)), torch.ones(8, 8))


model = get_peft_model(base_model(), LoraConfig(r=4, target_modules=["0"]))
compiled, optimizer = torch.compile(model, backend="eager"), torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(100):
    loss_of(compiled).backward()
    optimizer.step()
    optimizer.zero_grad()

with tempfile.TemporaryDirectory() as output:
    model.save_pretrained(output, state_dict=compiled.state_dict())
    trained, loaded = loss_of(model).item(), loss_of(PeftModel.from_pretrained(base_model(), output)).item()

print(f"Result: the loss is {trained:.3f} after training, and {loaded:.3f} after saving and loading")
sys.exit(abs(loaded - trained) > 1e-6)
