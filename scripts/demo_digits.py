"""The demo's last part: a sweep on handwritten digits, which gives `casm ui` something to show."""

import struct
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

import cas_manifest as cas

EPOCHS = 40
TRAINING_ROWS = 1200
SWEEP = [(0.003, 16), (0.003, 64), (0.01, 16), (0.01, 64), (0.05, 64), (30.0, 64)]


def png(pixels: np.ndarray) -> bytes:
    """Encode a table of bytes as a grey image."""

    def chunk(content: bytes) -> bytes:
        length, checksum = len(content) - 4, zlib.crc32(content)
        return struct.pack(">I", length) + content + struct.pack(">I", checksum)

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 0, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


def store_the_digits(store: cas.Store) -> None:
    """Store a folder with a table of all the digits, and pictures of the first few."""
    digits = load_digits(as_frame=True)
    with tempfile.TemporaryDirectory() as scratch:
        images = Path(scratch, "images")
        images.mkdir()
        for index, image in enumerate(digits.images[:20]):
            enlarged = np.kron(255 - image * 15, np.ones((16, 16))).astype(np.uint8)
            (images / f"{index:02}-is-{digits.target[index]}.png").write_bytes(png(enlarged))
        digits.frame.to_csv(Path(scratch, "digits.csv"), index=False)
        Path(scratch, "README.txt").write_text(digits.DESCR)
        cas.Tags(store)["digits/data"] = cas.Directory.dump(Path(scratch), store)
    cas.Notes(store).add("digits/data", {"origin": "UCI, as scikit-learn ships it"})


def train(store: cas.Store, rate: float, hidden: int) -> float:
    """Train one network, with a point on its curves for each epoch. Gives its accuracy."""
    with cas.record_run(store, "train", {"rate": rate, "hidden": hidden, "epochs": EPOCHS}) as run:
        table = pd.read_csv(run.load("data", "digits/data") / "digits.csv")
        pixels, labels = table.drop(columns="target").to_numpy() / 16, table["target"].to_numpy()
        seen, unseen = slice(TRAINING_ROWS), slice(TRAINING_ROWS, None)
        model = MLPClassifier(
            (hidden,), solver="sgd", learning_rate_init=rate, batch_size=64, random_state=0
        )
        for epoch in range(EPOCHS):
            model.partial_fit(pixels[seen], labels[seen], classes=range(10))
            val_loss = log_loss(labels[unseen], model.predict_proba(pixels[unseen]))
            accuracy = model.score(pixels[unseen], labels[unseen])
            run.track(loss=model.loss_, val_loss=val_loss, accuracy=accuracy, step=epoch)
            if epoch >= 4 and model.loss_ > np.log(10):
                raise FloatingPointError(f"The loss is {model.loss_:.1f}, worse than guessing.")
        weights = {f"layer{index}": layer for index, layer in enumerate(model.coefs_)}
        biases = {f"bias{index}": bias for index, bias in enumerate(model.intercepts_)}
        run.save("model", weights | biases, tag=f"digits/rate-{rate}-hidden-{hidden}")
    return accuracy


def sweep(store: cas.Store) -> None:
    """Train six networks, of which the last diverges. A tag follows the best so far."""
    store_the_digits(store)
    best = 0.0
    for rate, hidden in SWEEP:
        with suppress(FloatingPointError):  # The store keeps it as a failed run.
            if (accuracy := train(store, rate, hidden)) > best:
                best, name = accuracy, f"digits/rate-{rate}-hidden-{hidden}"
                cas.Tags(store).set("digits/best", name, message=f"Accuracy rose to {best:.3f}.")
    notes = cas.Notes(store)
    notes.add("digits/best", {"stage": "candidate"}, message="Not yet tried on real scans.")
    cas.Retention(store).add("digits/best", last=3)
