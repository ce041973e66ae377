"""Train a network and its temperature in Lightning, keep the best checkpoint, and load its calibration.

Pass a number of devices, as in `python examples/lightning_loop.py 2`, to train under DDP.
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import torchcal
from torchcal.lightning import CalibrationCallback, load_calibration


def make_model():
    encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
    return torchcal.CalibratedSiamese(encoder, alpha=0.05, new_classes=False)


class Siamese(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        return self.model.loss(*batch)

    def validation_step(self, batch):
        self.log("val/loss", self.model.loss(*batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main(devices=1):
    lightning.seed_everything(0)
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target))
    train, validation, test = (DataLoader(rows, 64) for rows in random_split(data, [500, 700, 597]))

    best = ModelCheckpoint(monitor="val/nll")
    trainer = lightning.Trainer(max_epochs=15, devices=devices, callbacks=[CalibrationCallback(), best])
    trainer.fit(Siamese(), train, validation)

    if trainer.is_global_zero:
        print(load_calibration(make_model(), best.best_model_path).evaluate(test))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
