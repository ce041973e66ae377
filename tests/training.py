"""A Lightning module that knows nothing of torchcal."""

from importlib import import_module

import lightning.pytorch
import pytorch_lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from .wrappers import SUPPORT, make_encoder


class Training:
    def __init__(self, wrap=None):
        super().__init__()
        self.encoder = make_encoder()
        self.calibrated = wrap and wrap(self.encoder)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.encoder(batch[0]), batch[1])

    def validation_step(self, batch, index, dataloader_idx=0):
        self.encoder(batch[0])

    test_step = validation_step

    def train_dataloader(self):
        return loader(SUPPORT, 20, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Module(Training, lightning.pytorch.LightningModule):
    pass


class StandaloneModule(Training, pytorch_lightning.LightningModule):
    pass


def loader(data, batch_size=64, **options):
    return DataLoader(TensorDataset(*data), batch_size, **options)


def trainer(*callbacks, package="lightning.pytorch", **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
    defaults = {"max_epochs": 2, "accelerator": "cpu", "enable_checkpointing": saving, **quiet}
    return import_module(package).Trainer(callbacks=list(callbacks), **defaults | options)


class Tempered(Module):
    """It trains the temperature with the network."""

    def training_step(self, batch, index):
        return self.calibrated.loss(*batch)
