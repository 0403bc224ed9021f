"""Times each level of sharding on GPUs, beside torch's own optimizer and FSDP2."""

from functools import partial

from gpu_step import run_on_gpus
from sharded_step import measure

if __name__ == "__main__":
    run_on_gpus(partial(measure, peers=("ZeRO", "FSDP2")))
