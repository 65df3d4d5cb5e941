"""One rank of a job that trains with each framework in turn. Rank 0 saves what really happened."""

import json
from pathlib import Path

import torch

from nbmonitor import huggingface, lightning
from tests.frameworks import huggingface_parts, lightning_parts
from tests.frameworks.helpers import EVERY_STEP, Diary
from tests.frameworks.huggingface_parts import bert, classified, logged, stacked
from tests.frameworks.lightning_parts import Classifier, loader


def with_lightning():
    def fit(callback):
        settings = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2, "max_epochs": 3}
        trainer = lightning_parts.trainer_with(callback, use_distributed_sampler=False, **settings)
        model = Classifier()
        trainer.fit(model, share(loader(32), 4), share(loader(16, seed=1), 4))
        return trainer, model

    stopper = Diary(("epoch", 4) if RANK == 1 else None)
    callback = lightning.MonitorCallback("lightning.h5", every=EVERY_STEP, listeners=[stopper])
    trainer, model = fit(callback)
    trainer.test(model, share(loader(16, seed=2), 4), verbose=False)
    settings = {"devices": 2, "strategy": "ddp"}
    padded = lightning_parts.trainer_with(lightning.MonitorCallback("padded.h5"), **settings)
    loaders = {"odd": loader(13, batch_size=3), "small": loader(3, batch_size=3)}
    padded.test(Classifier(), loaders, verbose=False)
    fit(lightning.MonitorCallback("alone.h5", distributed=False))


def share(whole, batch_size):
    own = torch.utils.data.Subset(whole.dataset, range(RANK, len(whole.dataset), 2))
    return torch.utils.data.DataLoader(own, batch_size=batch_size)


def with_huggingface():
    callback = huggingface.MonitorCallback("huggingface.h5", every=EVERY_STEP)
    model, held_out = bert(), classified(21, seed=1)
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "ddp_backend": "gloo"}
    trainer = huggingface_parts.trainer_with(
        model,
        classified(48),
        callback,
        given={"eval_dataset": held_out},
        gradient_accumulation_steps=2,
        **settings,
    )
    trainer.train()
    facts = {name: logged(trainer, name) for name in ("loss", "grad_norm", "eval_loss")}
    facts["predicted"] = model.eval()(**stacked(held_out)).logits.argmax(1).tolist()
    if RANK == 0:
        Path("huggingface.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    RANK = torch.distributed.get_rank()
    with_lightning()
    with_huggingface()
    torch.distributed.destroy_process_group()
