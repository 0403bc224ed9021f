from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, NoReturn, TypeAlias

from torch import Tensor, device, dtype, nn
from torch._C._distributed_c10d import Backend, GradBucket, Store
from torch.optim import Optimizer

class Error(RuntimeError): ...
class UsageError(Error, ValueError): ...
class MismatchError(Error): ...
class PeerError(Error): ...
class TimeoutError(Error): ...
class StepAbortedError(Error): ...
class Guard: ...

class Communicator:
    """The C++ side of a process group. A method is collective unless it says otherwise."""

    @staticmethod
    def from_launcher(
        address: str, rank: int | None, size: int | None, timeout: timedelta | None, exact: bool, /
    ) -> Communicator:
        """Starts a job, as C++'s `init` does."""

    @staticmethod
    def on_store(store: Store, rank: int, size: int, timeout: timedelta | None, /) -> Communicator:
        """Starts a job whose ranks meet in `store`."""

    def open_among(
        self, name: str, members: Sequence[int], timeout: timedelta | None, /
    ) -> Communicator:
        """Opens another communicator of this job, under an unused name. Only `members` call."""

    def make_store(self) -> Store:
        """A store for all ranks of the job."""

    def environment_for_frameworks(self, store: Store) -> dict[str, str | None]: ...
    def select_device(self) -> device:
        """Local. As C++'s `select_device`."""

    def find_shared_device(self, identity: str, /) -> str:
        """Describes which ranks pass the same device identity. Empty if no two do."""

    def guard(self, backend: Backend, /) -> Guard:
        """Local. While the result lives, a dead rank or a failed job aborts `backend`."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def timeout(self) -> timedelta: ...
    @property
    def transport(self) -> str: ...

def make_backend(comm: Communicator, /) -> Backend: ...
def comm_of_backend(backend: Backend | None, /) -> Communicator | None:
    """The communicator of a backend that `make_backend` made, and None for any other."""

class ReducerOptions:
    bucket_bytes: int
    broadcast_buffers: bool
    gradient_as_bucket_view: bool
    overlap: bool | None
    check_drift: bool
    check_finite: bool
    param_dtype: dtype | None
    reduce_dtype: dtype | None
    share_initial_parameters: bool
    share_initial_buffers: bool

    def set_replicate_group(self, comm: Communicator, /) -> None: ...

class Reducer:
    """See src/gradients/reducer.h."""

    sync: bool

    def __init__(
        self,
        module: nn.Module,
        ignored: set[str],
        find_comm: Callable[[], Communicator],
        options: ReducerOptions,
        /,
    ) -> None: ...
    @staticmethod
    def sharded(
        optimizers: Sequence[ShardedOptimizerImpl],
        listed: Sequence[tuple[nn.Module, list[str]]],
        module: nn.Module,
        ignored: set[str],
        options: ReducerOptions,
        /,
    ) -> Reducer: ...
    def connect(self) -> None: ...
    @property
    def transport(self) -> str: ...
    def count_samples(self, count: int, /) -> None: ...
    def check_joinable(self) -> None: ...
    def set_hook(self, hook: Callable[[GradBucket], Tensor], /) -> None: ...
    def set_round_listener(self, callback: Callable[[], None] | None, /) -> None: ...
    def divide_by_all_ranks(self, all_ranks: bool, /) -> None: ...
    def track(self, output: Tensor, /) -> None: ...
    def track_loss(self, loss: Tensor, /) -> Tensor: ...
    def follow_resizes(self) -> None: ...
    def abort_forward(self) -> bool: ...
    def end_step(self) -> None: ...
    def share_buffers(self) -> None: ...
    def shadow(self) -> bool:
        """Whether it has taken part in a whole step."""

    def end_join(self, ran_to_the_end: bool, /) -> None: ...

class ShardedOptimizerImpl:
    """See src/sharding/sharded_optimizer_impl.h."""

    def __init__(
        self,
        outer: Optimizer,
        kind: str,
        is_torchs_own: bool,
        make_inner: Callable[[list[list[Tensor]]], object],
        originals: dict[Tensor, Tensor],
        comm: Communicator,
        /,
    ) -> None: ...
    def follow_groups(self) -> None: ...
    def step(self, loss_scale: float, overflow: bool, /) -> None: ...
    def gradient_norm(self, norm_type: float, counted: Sequence[Tensor] | None, /) -> Tensor: ...
    def clip(self, norm: Tensor, max_norm: float, /) -> None: ...
    @property
    def revision(self) -> int: ...
    def owners(self, parameter: Tensor, /) -> tuple[int, int]:
        """The first rank that owns a part, and the one after the last."""

    def edit_slices(self, edit: Callable[[], None], /) -> None: ...
    def all_gather_pickles(self, own: bytes, /) -> list[bytes]: ...
    def gather_states(self, recipient: int | None, /) -> list[dict[str, Any]]: ...
    def set_states(self, states: Sequence[dict[str, Any]], /) -> None: ...

def refuse_whole_model_optimizer(kind: str, /) -> NoReturn: ...
def model_gradient_norm(parameters: Sequence[Tensor], norm_type: float, /) -> Tensor: ...
def clip_gradients(parameters: Sequence[Tensor], norm: Tensor, max_norm: float, /) -> None: ...
def has_sharded_state(parameter: Tensor, /) -> bool: ...
def shard_weights(
    part: nn.Module, ignored: set[str], path: str, optimizer: ShardedOptimizerImpl, /
) -> None: ...
def shard_blank_weights(
    model: nn.Module,
    ignored: set[str],
    unit_paths: list[list[str]],
    blank: list[Tensor],
    optimizer: ShardedOptimizerImpl,
    /,
) -> None: ...
def all_or_none(
    optimizer: ShardedOptimizerImpl, what: str, action: Callable[[], None], /
) -> None: ...
def local_range(parameter: Tensor, /) -> tuple[int, Tensor]: ...
def tensors_left_on(module: object, skipped: set[str], /) -> list[Tensor]: ...
def is_sealed(tensor: Tensor, /) -> bool: ...
def is_sharded_param(tensor: Tensor, /) -> bool: ...
def stored_dtype(parameter: Tensor, /) -> dtype:
    """Differs from the parameter's dtype while it is gathered in a `param_dtype`."""

def is_sharded_gradient(tensor: Tensor, /) -> bool: ...
def lend_if_sharded(entry: Tensor, /) -> Tensor: ...

class UnshardScope:
    def end(self, outputs: Sequence[Tensor], /) -> None: ...
    def end_edit(self) -> None: ...

class UnitList:
    """The units that have any of `parameters`, or only that of a `listed` module."""

    def __init__(self, parameters: Sequence[Tensor], listed: nn.Module | None, /) -> None: ...
    def casts(self) -> bool:
        """Whether a call would now compute in a `param_dtype`."""

    def gather_for_call(self) -> UnshardScope: ...
    def gather(self) -> UnshardScope:
        """Gathers the parameters in the dtype in which they are stored."""

class PipelineOptions:
    overlap: bool | None

    def __init__(
        self,
        stages: int | None,
        microbatches: int | None,
        schedule: str,
        chunks: int | None,
        shared: str,
        reduction: str,
        recompute: bool,
        device: device | None,
        bucket_bytes: int,
        check_drift: bool,
        check_finite: bool,
        /,
    ) -> None: ...

class LayerTensors:
    """See src/pipeline/chain.h. `borrowed` is None unless a factory has made the layer."""

    def __init__(
        self,
        parameters: Sequence[tuple[str, Tensor]],
        buffers: Sequence[tuple[str, Tensor]],
        borrowed: Sequence[Tensor] | None,
        /,
    ) -> None: ...

class PipelineTopology:
    stages: int
    replicas: int
    stage: int
    replica: int
    virtual_stages: int

    def __init__(self, comm: Communicator, options: PipelineOptions, /) -> None: ...
    def assign(
        self, layers: Sequence[LayerTensors | None], balance: Sequence[int], /
    ) -> list[int]: ...

_Tensors: TypeAlias = list[Tensor | None]
#: The tensors, and the indices of those that are not split.
_Batch: TypeAlias = tuple[_Tensors, set[int]]
_Compute: TypeAlias = Callable[[int, _Tensors], _Tensors]
_Loss: TypeAlias = Callable[[_Tensors, _Tensors], tuple[Tensor, int | None]]

class Executor:
    """See src/pipeline/executor.h."""

    overflowed: bool

    def __init__(
        self,
        topology: PipelineTopology,
        build: Callable[[], list[LayerTensors | None]],
        virtual_stages: Sequence[int],
        options: PipelineOptions,
        /,
    ) -> None: ...
    def tensors(self) -> list[tuple[Tensor, list[str], bool, bool]]:
        """Each tensor of the stage, its names, whether it is a buffer, and `is_own`."""

    def shard(
        self,
        optimizer: ShardedOptimizerImpl,
        units: Sequence[tuple[nn.Module, list[str]]],
        keep_bytes: int,
        /,
    ) -> None: ...
    def forward_backward(
        self, inputs: _Batch, targets: _Batch, compute: _Compute, loss: _Loss, scale: float, /
    ) -> float: ...
    def evaluate(
        self, inputs: _Batch, targets: _Batch, compute: _Compute, loss: _Loss, /
    ) -> float: ...
    def forward(self, inputs: _Batch, compute: _Compute, /) -> _Tensors: ...
    def clip_grad_norm(self, max_norm: float, norm_type: float, /) -> Tensor: ...

def train_batch_norm(
    comm: Communicator,
    input: Tensor,
    state: Sequence[Tensor | None],
    momentum: float | None,
    eps: float,
    /,
) -> Tensor:
    """`state` is the weight, the bias, the running mean and variance, and the batch count."""

def should_stop(comm: Communicator, /) -> bool: ...
def step_metrics(comm: Communicator, /) -> dict[str, float]: ...
def begin_step() -> None: ...
def steps_ended() -> int: ...

class EpochOrder:
    start: int
    def __init__(self, size: int, shuffle: bool, seed: int, epoch: int, start: int, /) -> None: ...
    def share_of(self, rank: int, ranks: int, /) -> list[int]: ...
    def state_after(self, consumed: int, ranks: int, /) -> dict[str, int]: ...
    def resumed(self, state: Mapping[str, int], /) -> EpochOrder: ...

class BackgroundSave:
    def wait(self) -> None: ...
    def done(self) -> bool: ...

class StepFolders:
    def __init__(self, folder: bytes, keep: int, /) -> None: ...
    def path_of(self, step: int, /) -> bytes: ...
    def latest(self, comm: Communicator | None, /) -> bytes | None: ...

def prepare_exit() -> None: ...

class StateKeeper: ...

class ElasticEngine(StateKeeper):
    def __init__(
        self,
        program: object,
        units: Mapping[nn.Module, list[str]],
        microbatches: int,
        sharding: int,
        seed: int,
        checkpoints: StepFolders | None,
        address: str,
        rank: int | None,
        size: int | None,
        timeout: timedelta | None,
        exact: bool,
        /,
    ) -> None:
        """Local. `program` is a `_Program` of _elastic.py."""

    def start(self) -> None: ...
    def step(
        self,
        loss_of: Callable[[int, int, int], tuple[Tensor, int | None]],
        max_norm: float | None,
        /,
    ) -> float:
        """`loss_of` gets the step, the micro-batch's index and its seed."""

    def should_stop(self) -> bool: ...
    def whole_states(self) -> list[dict[str, Any]] | None: ...
    @property
    def steps(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...

class SaveContents:
    def __init__(
        self,
        entries: Mapping[str, object] | None,
        optimizer: Optimizer | None,
        ranks: tuple[Communicator | None, Executor | None, StateKeeper | None],
        extra: object,
        rank_state: object,
        exclude_frozen: bool,
        /,
    ) -> None:
        """`entries` are those of the model's `state_dict`, with its own tensors in them."""

    def save(self, path: str, /) -> None: ...
    def save_async(self, path: str | bytes, steps: StepFolders | None, /) -> BackgroundSave: ...

def save_model_folder(
    path: str,
    entries: Mapping[str, object],
    ranks: tuple[Communicator | None, Executor | None, StateKeeper | None],
    contents: object,
    /,
) -> None:
    """`contents` is a `_Contents` of huggingface/_save.py."""

class SafetensorsReader:
    def __init__(self, path: str | PathLike[str], /) -> None: ...
    def tensors(self) -> dict[str, tuple[dtype, list[int]]]: ...
    def read(self, name: str, begin: int, out: Tensor, /) -> None: ...

def load_checkpoint(
    path: str,
    entries: Mapping[str, object] | None,
    optimizer: Optimizer | None,
    ranks: tuple[Communicator | None, Executor | None, StateKeeper | None],
    find_misfit: Callable[[dict[str, Tensor]], str | None],
    /,
) -> tuple[Any, dict[str, Any], dict[str, Tensor]]:
    """Returns `extra`, the entries that are not tensors, and the buffers of another shape.

    Before anything changes, `find_misfit` gets those buffers, and names one that must be refused.
    """

def load_rank_states(path: str, /) -> list[Any]: ...

class RemoteError(Error): ...

class Reference:
    def __init__(self, value: object, /) -> None: ...
    def owner(self) -> tuple[str, int]: ...
    def is_owner(self) -> bool: ...
    def is_confirmed(self) -> bool: ...
    def fetch(self, timeout: timedelta | None, /) -> Any: ...
    def local_value(self) -> Any: ...

class Promise:
    def set_result(self, outcome: object, /) -> None: ...

def fail_future(
    future: object, message: bytes, make_exception: Callable[[], Exception], /
) -> None: ...
def check_rpc_not_started() -> None: ...
def init_rpc(
    name: str,
    comm: Communicator,
    threads: int,
    timeout: timedelta,
    device_maps: dict[str, dict[device, device]],
    /,
) -> None: ...
def shutdown_rpc(graceful: bool, timeout: timedelta, /) -> None: ...
def worker_info(name: str, /) -> tuple[str, int]: ...
def worker_names() -> list[str]: ...
def rpc_timeout_ms() -> int: ...
def has_device_map(worker: int, /) -> bool: ...
def worker_id(name: str, /) -> int: ...
def rpc_sync(*request: object) -> Any: ...
def rpc_async(*request_and_future: object) -> None: ...
def remote(*request: object) -> Reference: ...
def is_recording() -> bool: ...
def count_references() -> int: ...

class Context:
    def open(self) -> int: ...
    def release(self) -> None: ...

def dist_backward(context: int, roots: Sequence[Tensor], retain_graph: bool, /) -> None: ...
def get_gradients(context: int, /) -> dict[Tensor, Tensor]: ...
def check_context(context: int, /) -> None: ...
def step_with_gradients(
    context: int, parameters: list[Tensor], step: Callable[[], object], /
) -> None: ...
def count_contexts() -> int: ...
def verify(
    make: Callable[[], object],
    make_parallel: Callable[[], object] | None,
    comm: Communicator,
    has_own_step: bool,
    replicas: int | None,
    tolerance: float | None,
    microbatches: int,
    max_norm: float | None,
) -> tuple[list[tuple[str, str, float, list[int], str, str]], bool, str]: ...
def refuse_lone_optimizer() -> NoReturn: ...
def refuse_synchronised_norm() -> NoReturn: ...

class Layout:
    """Keeps an entry in a parameter's layout for as long as it lives."""

class TensorGroup:
    """See src/tensor_parallel/tensor_group.h."""

    size: int
    aborts: int

    def __init__(self, comm: Communicator, /) -> None: ...
    def share_buffers(self, buffers: list[Tensor], /) -> None: ...
    def check_buffer(self, name: str, buffer: Tensor, /) -> None: ...
    def all_or_none(self, what: str, action: Callable[[], object], /) -> None: ...
    def start_alike(self, lines: list[str], tensors: Sequence[Tensor], on: device, /) -> None: ...
    def begin_forward(self, inputs: list[Tensor], on: device, is_training: bool, /) -> None: ...
    def abort_forward(self, parameters: list[Tensor], /) -> None: ...

class SplitLayer:
    """See src/tensor_parallel/split_layer.h."""

    name: str
    features: int
    own: tuple[int, int]

    def __init__(self, group: TensorGroup, name: str, features: int | None, /) -> None: ...
    def check_heads(self, heads: int, /) -> None: ...
    def slice(self, whole: Tensor, dim: int, /) -> Tensor: ...
    def describe(self, parameter: Tensor, dim: int, /) -> Layout: ...
    def gather(self, own: Tensor, dim: int, /) -> Tensor: ...
    def column_linear(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, gathers: bool, trains: bool, /
    ) -> Tensor: ...
    def row_linear(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, splits_input: bool, /
    ) -> Tensor: ...
    def embed_rows(self, indices: Tensor, weight: Tensor, padding: int | None, /) -> Tensor: ...
    def embed_columns(self, indices: Tensor, weight: Tensor, padding: int | None, /) -> Tensor: ...
    def share(self, whole: Tensor, /) -> Tensor: ...
    def share_weight(self, weight: Tensor, /) -> Tensor: ...

class WeightCheck:
    """See src/tensor_parallel/weight_check.h."""

    def __init__(self, group: TensorGroup, name: str, is_split: bool, /) -> None: ...
    def see(self, parameter: Tensor, gradient: Tensor, /) -> bool: ...

def describe_slice(
    parameter: Tensor, comm: Communicator, dim: int, offset: int, full_size: int, /
) -> Layout: ...
def split_of(parameter: Tensor, /) -> tuple[int, int, int] | None: ...
def is_managed(parameter: Tensor, /) -> bool: ...
def agree_on_overflow_of_slices(parameters: list[Tensor], found_inf: Tensor, /) -> None: ...
def require_elementwise(
    kind: str, make: Callable[[Tensor], Callable[[], object]], on: device, /
) -> None: ...
def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    comm: Communicator,
    ignore_index: int,
    reduction: int,
    label_smoothing: float,
    /,
) -> Tensor: ...

class TraceRecording:
    def __init__(self, rank: int, size: int) -> None: ...
