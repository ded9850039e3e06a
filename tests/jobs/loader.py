"""A real DataLoader: loader.py raise|large|wait."""

import os
import signal
import sys

import torch
from progress import report


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 1 and sys.argv[1] == "raise":
            raise KeyError("label")
        if index == 1 and sys.argv[1] == "wait":
            report("ready", pid=os.getppid(), worker=os.getpid())
            signal.pause()
        return torch.zeros(4 << 20 if sys.argv[1] == "large" else 1)


for _ in torch.utils.data.DataLoader(Samples(), num_workers=1):
    pass
