"""The same as train.py, into a file, with each checkpoint added to DVC and pushed."""

import subprocess
import sys
from pathlib import Path

import torch
from model import build, examples, one_epoch

name, rate, epochs = sys.argv[1].replace("/", "-"), float(sys.argv[2]), int(sys.argv[3])
last = Path(f"{name}.checkpoint")

model, data, done = build(), examples(Path("images")), 0
if last.exists():
    state, done = torch.load(last)
    model.load_state_dict(state)
for epoch in range(done + 1, epochs + 1):
    one_epoch(model, data, rate)
    if epoch < epochs:
        torch.save((model.state_dict(), epoch), last)
        subprocess.run(["dvc", "add", "--quiet", last], check=True)
        subprocess.run(["dvc", "push", "--quiet", last], check=True)
    print("epoch", epoch, flush=True)
torch.save(model.state_dict(), f"{name}.pt")
last.unlink(missing_ok=True)
Path(f"{last}.dvc").unlink(missing_ok=True)
