"""Correct DP-SGD under Lightning, with validation and a checkpoint: `lightning_module.py`."""

import warnings

import lightning
import torch
from opacus import PrivacyEngine
from opacus.data_loader import DPDataLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

warnings.simplefilter("ignore")
x = torch.randn(300, 1, 6, 6)
data = TensorDataset(x, (x.sum((1, 2, 3)) > 0).long())


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DPDataLoader.from_data_loader(DataLoader(data, batch_size=30))

    def val_dataloader(self):
        return DataLoader(data, batch_size=500)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Flatten())
        self.head = nn.Linear(64, 2)
        self.engine = PrivacyEngine(accountant="rdp")

    def forward(self, x):
        return self.head(self.features(x).relu())

    def configure_optimizers(self):
        hooks, optimizer, _ = self.engine.make_private(
            module=self,
            optimizer=torch.optim.SGD(self.parameters(), 0.05, momentum=0.9),
            data_loader=DataLoader(data, batch_size=30),
            noise_multiplier=0.7,
            max_grad_norm=1.0,
        )
        self.kept = {"hooks": hooks}
        return optimizer

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))


model = Classifier()
trainer = lightning.Trainer(
    max_epochs=2, logger=False, enable_progress_bar=False, enable_model_summary=False
)
trainer.fit(model, datamodule=Data())
print("epsilon", model.engine.get_epsilon(1e-5))
