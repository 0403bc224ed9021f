from collections.abc import Sequence
from datetime import timedelta

from torch._C._distributed_c10d import Backend
from torch.distributed import Store

class Error(RuntimeError): ...
class UsageError(Error, ValueError): ...
class MismatchError(Error): ...
class PeerError(Error): ...
class TimeoutError(Error): ...
class StepAbortedError(Error): ...

class Channel:
    """An ordered stream of calls among some ranks. Every method is collective and blocks."""

    @staticmethod
    def from_launcher(
        address: str, rank: int | None, size: int | None, timeout: timedelta | None, /
    ) -> Channel:
        """Starts a job, as C++'s `init` does."""

    @staticmethod
    def on_store(store: Store, rank: int, size: int, timeout: timedelta | None, /) -> Channel:
        """Starts a job whose ranks meet in `store`."""

    def open_among(
        self, name: str, members: Sequence[int], timeout: timedelta | None, /
    ) -> Channel:
        """Another channel of this job, with a name that none has. Only `members` call."""

    def make_store(self) -> Store:
        """A store for all ranks of the job."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def timeout(self) -> timedelta: ...
    @property
    def transport(self) -> str: ...

def make_backend(channel: Channel, /) -> Backend: ...
def channel_of_backend(backend: Backend | None, /) -> Channel | None:
    """The channel of a backend that `make_backend` made, and None for any other."""
