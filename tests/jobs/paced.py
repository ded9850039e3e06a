"""paced.py SCENARIO [NAME=VALUE...]: a training loop with a slow rank, or one that only looks so.

A step takes `step` seconds, in a sleep on gloo and in a kernel on the pretend GPU. From `start`
seconds in, the rank `faulty` costs the job the share `loss`.
"""

import ctypes
import gc
import mmap
import os
import random
import signal
import sys
import threading
import time
import zlib

from progress import report

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # before any thread starts

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.distributed.nn  # noqa: E402 - see the end

SCENARIO = sys.argv[1]
GIVEN = dict(each.split("=") for each in sys.argv[2:])
STEP, LOSS = float(GIVEN.get("step", 0.2)), float(GIVEN.get("loss", 0.35))
START, END = float(GIVEN.get("start", 0)), float(GIVEN.get("end", "inf"))
EXTRA = STEP * LOSS / (1 - LOSS)
ON_GPU = GIVEN.get("backend") == "nccl"


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(2000))


def decode(seconds):
    compute(seconds)


def fetch_remote(seconds):
    time.sleep(seconds)


class Samples(torch.utils.data.Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 1 << 20

    def __getitem__(self, _):
        self.load()
        return torch.ones(4)


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1024))

    def forward(self, values):
        return values * self.weight


class Job:
    """Each scenario is a method, which is called at the start of every step."""

    def __init__(self, rank, world):
        self.rank, self.world, self.number = rank, world, 0
        self.is_faulty = rank == int(GIVEN.get("faulty", world - 1))
        self.random = random.Random(f"{GIVEN.get('seed')} {rank}")
        device = torch.device("cuda", rank) if ON_GPU else "cpu"
        if ON_GPU:
            torch.cuda.set_device(device)
        backend, store = "nccl" if ON_GPU else "gloo", os.environ.get("STORE")
        dist.init_process_group(backend, store, rank=rank, world_size=world)
        self.data = torch.ones(1024, device=device)
        self.model = Scale().to(device)
        if GIVEN.get("sync") == "ddp":
            self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        self.kept = None

    @property
    def is_slow(self):
        return self.is_faulty and self.has_begun

    @property
    def has_begun(self):
        return START <= time.monotonic() - self.began < END

    def every(self, seconds):
        """Alike in all ranks."""
        steps = max(round(seconds / STEP), 1)
        return self.number % steps == steps - 1

    def forward(self, seconds=STEP):
        seconds *= self.random.uniform(0.95, 1.05)
        if ON_GPU:
            ctypes.CDLL("libcuda.so.1").stub_kernel(None, ctypes.c_double(seconds))
        else:
            time.sleep(seconds)

    def synchronize(self):
        if GIVEN.get("sync") == "ddp":
            self.model(self.data).sum().backward()
        elif GIVEN.get("sync") == "async":
            dist.all_reduce(self.data, async_op=True).wait()
        else:
            dist.all_reduce(self.data)
        self.data[0].item()

    def train(self):
        self.synchronize()
        report("ready")
        if "held" in GIVEN:
            signal.sigwait([signal.SIGUSR1])
        self.began = time.monotonic()
        for self.number in range(int(GIVEN.get("steps", 1 << 30))):
            getattr(self, SCENARIO)()
            self.forward()
            self.synchronize()
            if self.rank == 0 and "prints" in GIVEN:
                print(f"step {self.number} loss 1.5", file=sys.stderr, flush=True)

    def steady(self):
        pass

    def sleep(self):
        if self.is_slow:
            fetch_remote(EXTRA)

    def work(self):
        if self.is_slow:
            decode(EXTRA)

    def data_loader(self, load=fetch_remote, workers=1):
        # A worker loads during the step, so only what exceeds that is lost.
        seconds = EXTRA + STEP * workers
        if not self.kept:
            samples = Samples(lambda: load(seconds) if self.is_slow else None)
            self.kept = iter(torch.utils.data.DataLoader(samples, num_workers=workers))
        next(self.kept)

    def decoding_workers(self):
        self.data_loader(decode)

    def no_workers(self):
        self.data_loader(decode, workers=0)

    def storage(self):
        if not self.is_slow:
            return
        self.kept = self.kept or os.open(f"log-{os.getpid()}", os.O_CREAT | os.O_RDWR | os.O_DIRECT)
        block, end = mmap.mmap(-1, 4096), time.monotonic() + EXTRA
        while time.monotonic() < end:
            os.pwrite(self.kept, block, 0)
            os.fsync(self.kept)

    def garbage(self):
        """A full collection takes as long as the process has objects."""
        if not self.is_slow:
            return
        if not self.kept:
            self.kept = [[] for _ in range(100_000)]
        end = time.monotonic() + EXTRA
        while time.monotonic() < end:
            gc.collect(2)

    def shared_core(self):
        """The test runs another program on the last core."""
        if self.is_slow:
            os.sched_setaffinity(0, [os.cpu_count() - 1])
        elif not self.number:
            os.sched_setaffinity(0, range(os.cpu_count() - 1))
        compute(EXTRA)

    def threads(self):
        def tokenize(text=os.urandom(1 << 20)):  # noqa: B008
            while True:
                zlib.compress(text)

        if self.is_slow and not self.kept:
            os.sched_setaffinity(0, [os.cpu_count() - 1])
            self.kept = [threading.Thread(target=tokenize, daemon=True).start() for _ in range(7)]
        elif not self.number:
            os.sched_setaffinity(0, range(os.cpu_count() - 1))
        compute(EXTRA / 7)

    def uneven(self):
        if random.Random(self.number).randrange(self.world) == self.rank:
            fetch_remote(2 * STEP)

    def all_slower(self):
        self.is_faulty = True
        self.data_loader()

    def warm_up(self):
        if self.is_faulty and self.number < 10:
            fetch_remote(1)

    def compiling(self):
        """Each new function is compiled afresh."""
        if self.rank == 0 and self.every(10):
            torch._dynamo.reset()
            torch.compile(lambda x: sum(x.sin() + n for n in range(60)), backend="eager")(
                torch.ones(4)
            )

    def evaluation(self):
        if self.every(2):
            self.evaluate() if self.rank == 0 else None
            dist.barrier()

    def evaluate(self):
        for _ in range(4):
            fetch_remote(0.25)

    def joint_evaluation(self):
        if self.every(30):
            self.validate()

    def validate(self):
        for _ in range(40):
            self.forward(0.8)
            self.synchronize()

    def generation(self):
        if self.rank == 0 and self.every(8):
            self.generate_samples()

    def generate_samples(self):
        end = time.monotonic() + float(GIVEN.get("pause", 27))
        while time.monotonic() < end:
            compute(0.01)
            time.sleep(0.04)

    def own_task(self):
        if self.every(4):
            self.upload_plots() if self.rank == 0 else None
            dist.barrier()

    def long_task(self):
        if self.every(2):
            self.make_plots() if self.rank == 0 else None
            dist.barrier()

    def make_plots(self):
        compute(float(GIVEN["pause"]))

    def upload_plots(self):
        fetch_remote(2)

    def saving(self):
        if self.rank == 0 and self.every(3):
            self.save_checkpoint()

    def save_checkpoint(self):
        torch.save(torch.ones(1 << 18), f"model-{os.getpid()}.pt")
        fetch_remote(1)

    def accumulation(self):
        for _ in range(int(GIVEN.get("batches", 15))):
            self.forward()

    def pipeline(self):
        """The stages differ in size, as with an embedding at one end."""
        for _ in range(4):
            if self.rank:
                dist.recv(self.data, self.rank - 1)
            self.data[0].item()
            fetch_remote(STEP * (1.6 if self.is_faulty else 1) / 4)
            if self.rank < self.world - 1:
                dist.send(self.data, self.rank + 1)


os.environ["STUB_DIR"] = os.getcwd()  # where the ranks of the pretend GPU meet
Job(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])).train()
# That module, if imported later, holds on to the group. Its threads can then abort the exit.
dist.destroy_process_group()
