"""What the work on packed stores puts."""

import os
from pathlib import Path

import numpy as np

FILES_PER_FOLDER = 1000


def place_in_tree(number: int) -> str:
    return f"{number // FILES_PER_FOLDER:04}/{number:07}.bin"


def random_tree(path: Path, files: int, size: int = 4096) -> Path:
    """Files of `size` bytes, all different, a thousand to a subfolder."""
    for number in range(files):
        name = f"{path}/{place_in_tree(number)}"
        if number % FILES_PER_FOLDER == 0:
            os.makedirs(os.path.dirname(name))
        with open(name, "wb", buffering=0) as file:
            file.write(os.urandom(size))
    return path


def weights_file(path: Path, mebibytes: int) -> Path:
    """Normally distributed float32, as a model's weights are."""
    generator = np.random.default_rng(mebibytes)
    with path.open("wb") as file:
        for _ in range(mebibytes):
            file.write(generator.standard_normal(2**18, np.float32) * np.float32(0.02))
    return path
