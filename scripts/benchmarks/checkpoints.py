"""Writing checkpoints, and adding one to Xet. It runs in the environment of those peers."""

import sys
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_LAST_LAYER = "encoder.layer.5."
_STEP = 1e-3


def _trained(weights: dict, prefix: str) -> dict:
    """The weights with noise, as from training, on all whose names start with `prefix`."""
    import torch

    def moved(tensor):
        new = (tensor.float() + _STEP * torch.randn(tensor.shape)).to(tensor.dtype)
        # In bfloat16 a small step can round to none.
        return torch.where(new == tensor, torch.nextafter(tensor, tensor + 1), new)

    torch.manual_seed(0)
    return {
        name: moved(each) if name.startswith(prefix) and each.is_floating_point() else each
        for name, each in weights.items()
    }


def write(first: str, second: str, change: str, dtype: str) -> None:
    """Write the model to `first`, and the next checkpoint to `second`. The suffix is the format."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file

    weights = {
        name: each.to(getattr(torch, dtype), copy=True) if each.is_floating_point() else each
        for name, each in load_file(hf_hub_download(MODEL, "model.safetensors")).items()
    }
    prefix = {"last layer": _LAST_LAYER, "every weight": ""}[change]
    for path, tensors in ((first, weights), (second, _trained(weights, prefix))):
        Path(path).parent.mkdir(parents=True)
        (save_file if path.endswith(".safetensors") else torch.save)(tensors, path)


def add_to_xet(folder: str, path: str) -> None:
    from hf_xet import XetSession

    commit = XetSession().new_upload_commit(endpoint=f"local://{folder}")
    commit.start_upload_file(path)
    commit.wait_to_finish()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
