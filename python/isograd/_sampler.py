"""A sampler that neither pads nor drops."""

import sys
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from isograd import _C
from isograd._groups import GroupLike, group_or_default


@dataclass
class _Pass:
    """One iteration over what is left of an epoch."""

    epoch: int
    #: How many samples of the epoch the job had before it.
    start: int = 0
    #: Whether `set_epoch` has confirmed `start`, which then holds for any number of passes.
    is_confirmed: bool = False
    drawn: int = 0
    has_run_out: bool = False
    #: Whether a `DataLoader` with workers draws the indices, ahead of the training loop.
    is_prefetched: bool = False

    def draw(self, indices: list[int]) -> Iterator[int]:
        self.is_prefetched = _is_in_loader_with_workers(sys._getframe())
        for index in indices:
            self.drawn += 1
            yield index
        self.has_run_out = True


def _is_in_loader_with_workers(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code is _MultiProcessingDataLoaderIter._try_put_index.__code__:
            return True
        frame = frame.f_back
    return False


class DistributedSampler(torch.utils.data.DistributedSampler[int]):
    """Gives each rank its share of a data set, in the order of the C++ class.

    Every sample goes to exactly one rank, so shares may differ by one sample and a rank may get
    one batch fewer: train under `join`. Call `set_epoch` before each epoch to shuffle anew.

    It derives from torch's class so that frameworks do not split its share again.
    """

    dataset: Any
    _pass: _Pass | None = None

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = True,
        seed: int = 0,
        process_group: GroupLike | None = None,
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
        """After `load_state_dict`, only the samples that are left count."""
        return len(
            range(self._current_pass().start + self.rank, self.total_size, self.num_replicas)
        )

    def __iter__(self) -> Iterator[int]:
        last = self._current_pass()
        # A program that never calls set_epoch means a new epoch by each whole pass.
        is_over = last.has_run_out and not last.is_confirmed
        self._pass = _Pass(self.epoch, 0 if is_over else last.start, last.is_confirmed)
        return self._pass.draw(self._order(self._pass.start).share_of(self.rank, self.num_replicas))

    def set_epoch(self, epoch: int) -> None:
        """Selects the shuffle. A position that was loaded for the same epoch stays."""
        self.epoch = epoch
        last = self._current_pass()
        self._pass = _Pass(epoch, 0 if last.has_run_out else last.start, is_confirmed=True)

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """The epoch and the job's position in it, valid on any number of ranks.

        Args:
            consumed: How many samples each rank has trained on in this pass: its batches times the
                batch size. By default as many as the sampler has given, which is too many for a
                loader that reads ahead. So a `DataLoader` with workers requires it.
        """
        current = self._current_pass()
        if consumed is None:
            if current.is_prefetched:
                raise _C.UsageError(
                    "A DataLoader with workers draws samples before they are trained on. Give "
                    "state_dict the number that this rank has trained on in this pass, such as "
                    "consumed=batches * batch_size."
                )
            consumed = self.total_size if current.has_run_out else current.drawn
        if not hasattr(consumed, "__index__") or consumed < 0:
            raise _C.UsageError(f"consumed must be an int of 0 or more, but is {consumed!r}.")
        order = self._order(current.start)
        return order.state_after(min(int(consumed), self.total_size), self.num_replicas)

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Sets `epoch`, and has the next pass give the samples that were left in it."""
        order = self._order(0).resumed(state_dict)
        self.epoch = state_dict["epoch"]
        self._pass = _Pass(self.epoch, order.start)

    def _current_pass(self) -> _Pass:
        return self._pass if self._pass and self._pass.epoch == self.epoch else _Pass(self.epoch)

    def _order(self, start: int) -> _C.EpochOrder:
        seed, epoch = self.seed % 2**64, self.epoch % 2**64
        return _C.EpochOrder(self.total_size, self.shuffle, seed, epoch, start)
