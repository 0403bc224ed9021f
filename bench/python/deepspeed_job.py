"""A job for DeepSpeed, which takes its groups from the default one. That is therefore on Gloo."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch.distributed as dist
from rounds import Plan, record_setup, start

_CPUS = sorted(os.sched_getaffinity(0))


@contextmanager
def setting_up() -> Iterator[None]:
    """Gloo threads started in here get the settings of the fastest of `gloo_groups`."""
    os.sched_setaffinity(0, _CPUS)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with redirect_stdout(sys.stderr):
        yield
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    os.sched_setaffinity(0, [_CPUS[int(os.environ["RANK"]) % len(_CPUS)]])


@contextmanager
def deepspeed_job() -> Iterator[tuple[Any, Plan]]:
    """Gives DeepSpeed's module, which builds its kernels at their first use."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=os.environ["WORLD_SIZE"])

    def join() -> None:
        with setting_up():
            dist.init_process_group("gloo")
            importlib.import_module("deepspeed").init_distributed("gloo")

    try:
        plan = start(join)
        deepspeed = importlib.import_module("deepspeed")
        record_setup({"DeepSpeed": deepspeed.__version__})
        yield deepspeed, plan
        dist.destroy_process_group()
    finally:
        # DeepSpeed leaves its shared memory behind.
        name = "_".join(os.environ[part] for part in ("MASTER_ADDR", "MASTER_PORT", "RANK"))
        Path(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_{name}").unlink(missing_ok=True)
