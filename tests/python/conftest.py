"""Prepares the process from which `ranks.run_ranks` forks."""

import torch

# The first optimizer would import it in every rank, which takes seconds.
import torch._dynamo

# A forked child cannot use an OpenMP pool that its parent has started.
torch.set_num_threads(1)
