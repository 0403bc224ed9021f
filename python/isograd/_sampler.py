"""A sampler that neither pads nor drops."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist

from isograd import _C
from isograd._groups import group_or_default


class DistributedSampler(torch.utils.data.DistributedSampler[int]):
    """Gives each rank its share of a data set, in the order of the C++ class.

    Every sample goes to exactly one rank, so shares may differ by one sample and a rank may get
    one batch fewer: train under `join`. Call `set_epoch` before each epoch to shuffle anew.

    It derives from torch's class so that frameworks do not split its share again.
    """

    dataset: Any

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = True,
        seed: int = 0,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        group = group_or_default(process_group)
        self.rank, self.num_replicas = group.rank(), group.size()
        self.epoch = 0

    # torch's class has these as attributes. Setting one could have no effect here, so it raises.

    @property
    def drop_last(self) -> bool:  # type: ignore[override]
        return False

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self.dataset)

    def __len__(self) -> int:
        return len(range(self.rank, self.total_size, self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        size, seed, epoch = self.total_size, self.seed % 2**64, self.epoch % 2**64
        return iter(_C.share_of(size, self.rank, self.num_replicas, self.shuffle, seed, epoch))
