"""A frozen backbone, of 32 MiB at full size, and a head that learns."""

import os
import signal
from pathlib import Path

import lightning
import torch


class Net(lightning.LightningModule):
    def __init__(self, rate: float, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        layers = [torch.nn.Linear(3072, width), torch.nn.ReLU(), torch.nn.Linear(width, 1024)]
        self.backbone = torch.nn.Sequential(*layers).requires_grad_(False)
        self.head = torch.nn.Linear(1024, 4)

    def on_train_epoch_start(self) -> None:
        if str(self.current_epoch) == os.environ.get("KILL_AT_EPOCH"):
            os.kill(os.getpid(), signal.SIGKILL)
        print("epoch", self.current_epoch, flush=True)

    def training_step(self, rows: torch.Tensor) -> torch.Tensor:
        scores = self.head(self.backbone(rows[:, 1:] / 255 - 0.5))
        self.log("loss", loss := torch.nn.functional.cross_entropy(scores, rows[:, 0].long()))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.head.parameters(), lr=self.hparams.rate)


def fit(logger: object, name: str, rate: str, epochs: str, checkpoint: str | Path | None) -> Net:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rows = torch.frombuffer(bytearray(Path("examples.bin").read_bytes()), dtype=torch.uint8)
    batches = torch.utils.data.DataLoader(rows := rows.view(-1, 3073), len(rows) // 8)
    trainer = lightning.Trainer(
        logger=logger,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(f"checkpoints/{name}")],
        accelerator="cpu",
        max_epochs=int(epochs),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(net := Net(float(rate), int(os.environ["WIDTH"])), batches, ckpt_path=checkpoint)
    return net
