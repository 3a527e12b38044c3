"""Packs the images into one file. Each row is a label and then the pixels."""

from pathlib import Path

paths = sorted(Path("images").glob("*/*.ppm"), key=lambda path: int(path.stem))
rows = (bytes([int(path.parent.name)]) + path.read_bytes()[-3072:] for path in paths)
Path("examples.bin").write_bytes(b"".join(rows))
print("Packed the images.")
