"""A sampler that neither pads nor drops."""

from collections.abc import Iterator, Sized

import torch
import torch.distributed as dist

from isograd import _C
from isograd._groups import group_or_default


class DistributedSampler(torch.utils.data.Sampler[int]):
    """Gives each rank its share of a data set, in the order of the C++ class.

    Every sample goes to exactly one rank, so shares may differ by one sample and a rank may get
    one batch fewer: train under `join`. Call `set_epoch` before each epoch to shuffle anew.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = True,
        seed: int = 0,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._dataset = dataset
        self._shuffle = shuffle
        self._seed = seed
        group = group_or_default(process_group)
        self._rank, self._ranks = group.rank(), group.size()
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(self._rank, len(self._dataset), self._ranks))

    def __iter__(self) -> Iterator[int]:
        size, seed, epoch = len(self._dataset), self._seed % 2**64, self._epoch % 2**64
        return iter(_C.share_of(size, self._rank, self._ranks, self._shuffle, seed, epoch))
