"""weights.py FILE: load a model's weights as a service would, and print their hash."""

import hashlib
import sys

from safetensors.numpy import load_file


def load(path: object) -> None:
    tensors = sorted(load_file(path).items())
    print(hashlib.sha256(b"".join(tensor.tobytes() for _, tensor in tensors)).hexdigest())


if __name__ == "__main__":
    load(sys.argv[1])
