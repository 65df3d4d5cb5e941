import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def examples(count=38, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=generator)
    return x, x[:, :3].argmax(1)


def loader(count=38, seed=0, batch_size=8):
    """By default 5 batches, of which the last is short."""
    return DataLoader(TensorDataset(*examples(count, seed)), batch_size=batch_size)


class Classifier(lightning.LightningModule):
    def __init__(self, rate=0.1, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3))

    def scored(self, batch):
        x, y = batch
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, y), "logits": logits, "targets": y}

    def training_step(self, batch, index):
        return self.scored(batch)

    def validation_step(self, batch, index, dataloader_idx=0):
        return self.scored(batch)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        # Nesterov momentum overwrites the gradients.
        optimizer = torch.optim.SGD(
            self.parameters(), self.hparams.rate, momentum=0.9, nesterov=True, foreach=True
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def trainer_with(*callbacks, kind=lightning.Trainer, **settings):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return kind(callbacks=list(callbacks), **defaults | settings)
