"""The same as train.py, with curves and checkpoints in MLflow. It resumes from the local disk."""

import sys
from pathlib import Path

from lightning.pytorch.loggers import MLFlowLogger
from model import fit
from safetensors.torch import save_file

name, rate, epochs = sys.argv[1:]
logger = MLFlowLogger("stripes", name, log_model="all")
net = fit(logger, name, rate, epochs, max(Path("checkpoints", name).glob("*.ckpt"), default=None))
if not name.startswith("sweep/"):
    save_file(net.state_dict(), "model.safetensors")
