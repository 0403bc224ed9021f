"""Says which samples a stock Accelerator gives this rank, and then starts a second job."""

import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader

import isograd

isograd.init()
accelerator = Accelerator(cpu=True)
samples = [int(each) for each in accelerator.prepare(DataLoader(range(4)))]
dist.destroy_process_group()

assert isograd.init().size() == accelerator.num_processes
print(f"process {accelerator.process_index} of {accelerator.num_processes} gets {samples}")
dist.destroy_process_group()
