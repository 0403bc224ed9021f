"""Starts the processes of an elastic job at any moment, each as a fork of the test process."""

import contextlib
import os
import pickle
import signal
import sys
import time
import traceback

import pytest
import torch
from torch import nn

import isograd
from ranks import free_port

WIDTH = 150


class Model(nn.Module):
    """Its blocks are units at level 3, and have a range on each of five ranks."""

    def __init__(self, random=True):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH) if random else nn.Identity()
        self.dropout = nn.Dropout(0.2 if random else 0)
        self.head = nn.Linear(WIDTH, 3)
        self.never_used = nn.Parameter(torch.ones(5))

    def forward(self, x, index=0):
        x = self.dropout(self.norm(self.blocks[0](x).tanh()))
        if index % 3 == 1:
            x = self.blocks[1](x).tanh()
        return self.head(self.blocks[2](x).tanh())


def rows(step, index):
    generator = torch.Generator().manual_seed(100 * step + index)
    return torch.randn(2 + index % 3, WIDTH, generator=generator)


class Program:
    """What a user would write, with a scheduler, clipping and counted losses."""

    def __init__(self, level=0, microbatches=4, optimizer=torch.optim.AdamW, lr=0.01, **options):
        self.model = Model()
        self.optimizer = optimizer(self.model.parameters(), lr=lr)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        state = {"scheduler": self.scheduler}
        self.trainer = isograd.ElasticTrainer(
            self.model, self.optimizer, microbatches, sharding=level, state=state, **options
        )
        self.losses = {}

    def loss_of(self, step, index):
        x = rows(step, index)
        return (self.model(x, index) - x[:, :3]).square().mean(), len(x)

    def train(self, total, loss_of=None, after_step=lambda: None):
        while self.trainer.steps < total:
            loss = self.trainer.step(loss_of or self.loss_of, max_norm=0.5)
            self.losses[self.trainer.steps] = loss.item()
            self.scheduler.step()
            after_step()
        return self

    def result(self):
        return bits(self.model.state_dict())


def bits(tensors):
    return {
        name: value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        for name, value in tensors.items()
    }


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "The condition never held."
        time.sleep(0.005)


class Job:
    """A context manager. Its processes meet at MASTER_ADDR and MASTER_PORT, as by hand."""

    def __init__(self, folder, **environment):
        self._folder = folder
        self._environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self._environment |= environment
        self._running = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self._running:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def found(self, size, function):
        """Starts `function(rank)` on all ranks."""
        return [
            self.start(lambda rank=rank: function(rank), RANK=str(rank), WORLD_SIZE=str(size))
            for rank in range(size)
        ]

    def start(self, function, **environment):
        sys.stdout.flush()
        sys.stderr.flush()
        if pid := os.fork():
            self._running.add(pid)
            return pid
        try:
            torch.set_num_threads(1)
            os.environ.update(self._environment | environment)
            try:
                outcome = function()
            except isograd.Error as error:
                outcome = Raised(type(error).__name__, str(error))
            (self._folder / f"{os.getpid()}.result").write_bytes(pickle.dumps(outcome))
        except BaseException:
            (self._folder / f"{os.getpid()}.failure").write_text(traceback.format_exc())
        finally:
            with contextlib.suppress(BaseException):
                sys.stderr.flush()
                isograd._C.prepare_exit()
            os._exit(0)

    def outcome(self, pid):
        """What the function returned, `Raised` for an error of isograd's, or None if it died."""
        __tracebackhide__ = True
        wait_until(lambda: os.waitpid(pid, os.WNOHANG)[0], 120)
        self._running.remove(pid)
        if (failure := self._folder / f"{pid}.failure").exists():
            pytest.fail(failure.read_text(), pytrace=False)
        result = self._folder / f"{pid}.result"
        return pickle.loads(result.read_bytes()) if result.exists() else None

    def outcomes(self, pids):
        __tracebackhide__ = True
        return [self.outcome(pid) for pid in pids]


class Raised:
    def __init__(self, kind, message):
        self.kind, self.message = kind, message

    def __repr__(self):
        return f"{self.kind}: {self.message}"


def run(folder, size, function, **environment):
    """The outcomes of a job that nobody joins."""
    __tracebackhide__ = True
    with Job(folder, **environment) as job:
        return job.outcomes(job.found(size, function))


def alone(folder, total, **options):
    """The result of an uninterrupted process."""
    (result,) = run(folder, 1, lambda rank: Program(**options).train(total).result())
    assert isinstance(result, dict), result
    return result
