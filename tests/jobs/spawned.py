"""Ranks that no variable names: spawned.py spawn|fork|lightning|ray. Each raises at SIGUSR1."""

import os
import signal
import sys
import tempfile
import time

import failures
import peers
import torch
from progress import report


def train(rank, meeting_place):
    asked = []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
    group = peers.GlooGroup(init_method=f"file://{meeting_place}", rank=rank, world_size=2)
    group.step()
    report("ready", rank=rank)
    while not asked:
        group.step()
        time.sleep(0.01)
    failures.raise_error()


def with_ray(meeting_place):
    import ray

    ray.init(
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
    )

    @ray.remote
    class Trainer:
        def join(self, rank):
            self.group = peers.GlooGroup(
                init_method=f"file://{meeting_place}", rank=rank, world_size=2
            )
            return os.getpid()

        def run(self):
            while True:
                self.group.step()
                time.sleep(0.01)

    trainers = [Trainer.remote(), Trainer.remote()]
    for rank, pid in enumerate(ray.get([each.join.remote(n) for n, each in enumerate(trainers)])):
        report("ready", rank=rank, pid=pid)
    ray.get([each.run.remote() for each in trainers])


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            if index == 1:
                report("ready", rank=self.global_rank)
                signal.pause()
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", logger=False, max_epochs=1
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(100, 1)))


if __name__ == "__main__":
    place = f"{tempfile.mkdtemp(dir='.')}/store"
    if sys.argv[1] == "lightning":
        with_lightning()
    elif sys.argv[1] == "ray":
        with_ray(os.path.abspath(place))
    else:
        torch.multiprocessing.start_processes(
            train, [os.path.abspath(place)], 2, start_method=sys.argv[1]
        )
