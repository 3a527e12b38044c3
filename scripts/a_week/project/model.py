"""A frozen backbone of 32 MiB, and a head that learns."""

from pathlib import Path

import torch


def build() -> torch.nn.Sequential:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    layers = [torch.nn.Linear(3072, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 1024)]
    backbone = torch.nn.Sequential(*layers).requires_grad_(False)
    return torch.nn.Sequential(backbone, torch.nn.Linear(1024, 4))


def examples(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    paths = sorted(folder.glob("*/*.ppm"))
    pixels = bytearray(b"".join(path.read_bytes()[-3072:] for path in paths))
    images = torch.frombuffer(pixels, dtype=torch.uint8).view(-1, 3072) / 255 - 0.5
    return images, torch.tensor([int(path.parent.name) for path in paths])


def one_epoch(model: torch.nn.Sequential, data: tuple, rate: float) -> float:
    """Gives the accuracy."""
    features, labels = model[0](data[0]), data[1]
    optimizer = torch.optim.SGD(model[1].parameters(), lr=rate)
    for _ in range(10):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model[1](features), labels).backward()
        optimizer.step()
    return (model[1](features).argmax(1) == labels).float().mean().item()
