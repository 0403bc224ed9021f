"""A rank's part: trains with isograd as the plan says, and records what it sees."""

import contextlib
import functools
import hashlib
import os
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms.join import Join

import isograd
from combinations import layouts, models, overlap
from combinations.plan import Batch
from isograd._stored import Source, StoredParameter


class Snapshot(NamedTuple):
    """A tensor or a slice. The first replica keeps the values; the others must have its digest."""

    digest: bytes
    values: torch.Tensor | None


@dataclass
class Record:
    """What a rank saw in a step. Tensors are by name, and None where it did not or cannot look."""

    aborts: int
    loss_scale: float
    norm: float | None = None
    gradients: dict[str, Snapshot | None] | None = None
    weights: dict[str, Snapshot] | None = None
    buffers: dict[str, Snapshot] | None = None


class Trainer:
    """Sets a phase up. A subclass provides the layout: `wrap`, `accumulate` and `clip`."""

    def __init__(self, plan, phase, groups, checkpoint):
        self.plan, self.phase, self.groups, self.checkpoint = plan, phase, groups, checkpoint
        self.group = group = groups.data
        self.loss_of = layouts.loss_function(phase, groups.tensor)
        self.intervals = overlap.Intervals()
        first_step = phase.steps[0]
        on_meta = phase.on_meta_device or (phase.real_on_first_rank_only and group.rank() > 0)
        with torch.device("meta" if on_meta else "cpu"):
            self.module = models.build(plan)
        file = f"{checkpoint}.safetensors"
        if phase.from_safetensors:
            self.leave_weights_in(file)
        if phase.styles:
            layouts.split_tensors(plan, phase, self.module, groups.tensor)
        models.freeze(self.parameters, first_step)

        # The ranks that update the same parameters.
        self.data_group = group
        self.split()
        trained = models.parameter_groups(plan, self.own)
        trained = trained if plan.second_group_at < first_step.number else trained[:1]
        kind = models.optimizer_class(plan)
        if phase.level > 0:
            owners = groups.shard or self.data_group
            self.optimizer = isograd.ShardedOptimizer(trained, kind, owners, **plan.options)
        else:
            self.optimizer = kind(trained, **plan.options)
        table = self.module[0].table.weight
        if phase.wrapped_with_words:
            values, table.data = table.data, table.new_zeros(phase.wrapped_with_words, plan.width)
        self.wrap()
        if phase.from_safetensors == "from_pretrained" and phase.level == 0:
            # Adagrad makes its state at once, and so needs parameters that have memory.
            self.optimizer = kind(trained, **plan.options)
        if phase.wrapped_with_words:
            table.data = values
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=plan.scaler)
        if phase.index > 0:
            assert isograd.load(checkpoint, self.model, self.optimizer) == first_step.number
        if phase.from_safetensors == "load":
            isograd.load(file, self.model)

    @property
    def parameters(self):
        """By name. They are looked up each time, because wrapping replaces DTensors."""
        return dict(self.module.named_parameters())

    @property
    def own(self):
        """The parameters that this rank updates."""
        return self.parameters

    def leave_weights_in(self, file):
        """Saves the model, and takes its parameters' values away."""
        if self.groups.everyone.rank() == 0:
            state = self.module.state_dict()
            save_file({name: value.contiguous().clone() for name, value in state.items()}, file)
        dist.barrier(self.groups.everyone)
        if self.phase.from_safetensors == "load":
            for parameter in self.module.parameters():
                parameter.data.zero_()
            return
        reader, stored = isograd._C.SafetensorsReader(file), {}
        for name, parameter in list(self.module.named_parameters(remove_duplicate=False)):
            source = Source(reader, name, parameter.shape, (parameter.dtype,))
            stored.setdefault(parameter, StoredParameter.of(source, parameter.requires_grad))
            path, _, attribute = name.rpartition(".")
            setattr(self.module.get_submodule(path), attribute, stored[parameter])

    def split(self):
        """Divides the model among ranks, before the optimizer is made."""

    def wrap(self):
        """Wraps the model, after the optimizer is made. A step may call it again."""

    def accumulate(self, step, batches):
        """Runs forward and backward on this replica's batches, and returns the number of aborts."""
        raise NotImplementedError

    def clip(self, max_norm, norm_type):
        raise NotImplementedError

    @property
    def replica(self):
        return self.data_group.rank()

    def run(self):
        records = [self.step(step) for step in self.phase.steps]
        if self.phase.ends_in_failure:
            # The barrier keeps the error from reaching a rank that is still in its step.
            with contextlib.suppress(isograd.MismatchError):
                dist.barrier()
                dist.all_reduce(torch.ones(self.replica + 1))
            if self.replica > 0:
                return records
        self.save(self.phase.steps[-1].number + 1)
        if self.phase.is_long_run:
            self.saving.wait()
        return records

    def save(self, extra=None):
        save = isograd.save_async if self.phase.is_long_run else isograd.save
        self.saving = save(self.checkpoint, self.model, self.optimizer, extra)

    def step(self, step):
        models.freeze(self.parameters, step)
        if step.number == self.plan.second_group_at:
            self.optimizer.add_param_group(models.parameter_groups(self.plan, self.own)[1])
        if "wrap again" in step.extras:
            self.wrap()
        if "roll back" in step.extras:
            self.roll_back()
        if "evaluate" in step.extras:
            self.evaluate(step)
        if "uneven evaluation" in step.extras:
            with self.model.join():
                for _ in range(self.replica % 3):
                    self.evaluate(step)
        if "load in place" in step.extras:
            self.load_in_place()
        if "new memory" in step.extras:
            for parameter in self.parameters.values():
                parameter.data = parameter.data.clone()
        self.clear_gradients(step)

        if self.phase.is_long_run:
            # Nothing reads this one. It is in flight during the step.
            spare = isograd.save_async(f"{self.checkpoint}.spare", self.model, self.optimizer)
        record = Record(0, self.scaler.get_scale())
        with Join([self.model, self.optimizer]) if step.joined else contextlib.nullcontext():
            if self.replica not in step.joined:
                self.train(step, record)
                if self.phase.is_long_run:
                    assert not isograd.should_stop(self.group)
                    assert isograd.step_metrics(self.group)["waiting_share"] <= 1
        if self.phase.is_long_run:
            spare.wait()
        if step.shows_weights or step is self.phase.steps[-1]:
            record.weights = self.weights()
            record.buffers = self.snapshots(dict(self.model.named_buffers()))
        return record

    def weights(self):
        with self.gathered():
            return self.snapshots(self.own)

    def spoil_weights(self):
        with torch.no_grad(), self.gathered():
            for parameter in self.own.values():
                parameter.add_(1)

    def train(self, step, record):
        batches = [models.tensors_of(self.plan, batch) for batch in step.batches[self.replica]]
        record.aborts = self.accumulate(step, batches)
        gradients = {name: parameter.grad for name, parameter in self.own.items()}
        if self.phase.level < 2 and not step.joined:
            record.gradients = self.snapshots(gradients)
        if "hold gradients" in step.extras:
            self.held_gradients = gradients
        if "fork" in step.extras and self.phase.level < 3:
            whole = gradients.values() if self.phase.level < 2 else ()
            _overwrite_in_a_child([*self.own.values(), *whole])
            del whole
        del gradients

        self.scaler.scale(torch.ones(()))  # A scaler makes its state in its first `scale`.
        if step.unscale:
            self.scaler.unscale_(self.optimizer)
        if step.clips_model:
            record.norm = float(isograd.clip_grad_norm(self.model, *step.clip))
        elif step.clip:
            record.norm = float(self.clip(*step.clip))
        self.update()
        models.decay_learning_rates(self.optimizer)

    def load_in_place(self):
        saved = {name: value.clone() for name, value in self.module.state_dict().items()}
        self.spoil_weights()
        for name, value in self.module.state_dict().items():
            value.copy_(saved[name])

    def roll_back(self):
        self.save()
        self.spoil_weights()
        isograd.load(self.checkpoint, self.model, self.optimizer)

    def evaluate(self, step):
        is_collective = self.phase.pipeline or self.phase.level == 3
        if is_collective or self.group.rank() == 0:
            inputs, _ = models.tensors_of(self.plan, Batch(seed=1, rows=2))
            self.module.eval()
            with torch.inference_mode() if step.number % 2 else torch.no_grad():
                self.model(inputs)
            self.module.train()

    def clear_gradients(self, step):
        if step.clearing == "optimizer":
            self.optimizer.zero_grad()
        else:
            self.model.zero_grad(set_to_none=step.clearing == "none")
        # The optimizer would leave those that it does not have, or did not have last step.
        for name, parameter in self.parameters.items():
            if self.plan.groups[name] is None or step.number <= self.plan.second_group_at:
                parameter.grad = None

    def retry(self, step, attempt):
        """Calls `attempt` with this rank's fault until one succeeds. Returns how many failed."""
        for aborts, faults in enumerate(step.faults):
            with contextlib.suppress(models.InjectedError, isograd.StepAbortedError):
                attempt(self.own_fault(faults))
                return aborts
            if self.phase.unwrapped:  # Only a wrapper clears them by itself.
                self.model.zero_grad()
        attempt(None)
        return len(step.faults)

    def own_fault(self, faults):
        first = self.group.rank() * self.phase.tensor_ranks
        if not self.phase.dtensors:
            return faults.get(first + (self.groups.tensor.rank() if self.phase.styles else 0))
        # torch's collectives would wait for a tensor rank that has raised, so all of them raise.
        peers = range(first, first + self.phase.tensor_ranks)
        return next((faults[peer] for peer in peers if peer in faults), None)

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def gathered(self):
        return self.model.gathered() if self.phase.level == 3 else contextlib.nullcontext()

    def units(self, *outermost):
        """What level 3 shards, unless isograd chooses."""
        dice = random.Random(self.phase.sharding_seed)
        bodies = [block.body for block in self.module[1:-1]]
        # All replicas call these, whatever their batches.
        paths = [path for path in self.phase.styles if path.endswith(("up", "down", "norm"))]
        split = map(self.module.get_submodule, paths)
        modules = dict.fromkeys([*outermost, *self.module, *bodies, *split])
        return [each for each in modules if self.phase.level == 3 and dice.random() < 0.6]

    def snapshots(self, tensors):
        def snapshot(tensor):
            values = tensor.detach().to_dense().clone(memory_format=torch.contiguous_format)
            digest = hashlib.sha256(values.numpy().tobytes()).digest()
            return Snapshot(digest, values if self.replica == 0 else None)

        return {name: None if each is None else snapshot(each) for name, each in tensors.items()}


@contextlib.contextmanager
def _injecting(fault, batch):
    models.Probe.fault = (fault.layer, fault.moment) if fault and fault.batch == batch else None
    try:
        yield
    finally:
        models.Probe.fault = None


class DataParallelTrainer(Trainer):
    def wrap(self):
        phase = self.phase
        if phase.unwrapped:
            self.model = self.module
            return
        if phase.level < 2:
            self.model = isograd.DistributedDataParallel(
                self.module,
                process_group=self.group,
                bucket_cap_mb=phase.bucket_cap_mb,
                gradient_as_bucket_view=phase.bucket_views,
                reduce_dtype=phase.reduce_dtype,
            )
            return
        sharded = self.units(self.module)
        if phase.param_dtype and self.module not in sharded:
            sharded.append(self.module)
        self.model = isograd.ShardedDataParallel(
            self.module,
            self.optimizer,
            "auto" if phase.auto_units else sharded,
            param_dtype=phase.param_dtype,
            reduce_dtype=phase.reduce_dtype,
            bucket_cap_mb=phase.bucket_cap_mb,
            initialize=lambda module: None,
            replicate_group=self.groups.replicate,
        )

    def accumulate(self, step, batches):
        """An abort clears the gradients, so the step starts again from its first batch."""

        def attempt(fault):
            for index, (inputs, targets) in enumerate(batches):
                if step.count_samples:
                    self.model.count_samples(models.count_tokens(targets))
                local = step.no_sync and index + 1 < len(batches)
                context = self.model.no_sync() if local else contextlib.nullcontext()
                with _injecting(fault, index), context:
                    self.forward_backward(step, inputs, targets)

        return self.retry(step, attempt)

    def forward_backward(self, step, inputs, targets):
        with self.intervals.forward():
            loss = models.data_parallel_loss(
                self.plan, step, self.model, inputs, targets, self.loss_of
            )
        with self.intervals.backward():
            (loss * self.scaler.get_scale()).backward()

    def clip(self, max_norm, norm_type):
        if self.phase.level > 0:
            return self.optimizer.clip_grad_norm(max_norm, norm_type)
        return nn.utils.clip_grad_norm_(models.parameters_of(self.optimizer), max_norm, norm_type)


class PipelineTrainer(Trainer):
    def split(self):
        self.model = isograd.Pipeline(
            self.module,
            functools.partial(_microbatch_loss, self.phase, self.loss_of),
            process_group=self.group,
            bucket_cap_mb=self.phase.bucket_cap_mb,
            initialize=lambda module: None,
            **self.phase.pipeline,
        )
        self.data_group = self.model.data_group
        self.is_sharded = False

    @property
    def own(self):
        own = set(self.model.parameters())
        return {name: each for name, each in self.parameters.items() if each in own}

    def wrap(self):
        if self.phase.level >= 2 and not self.is_sharded:
            units = "auto" if self.phase.auto_units else self.units()
            self.model.shard(self.optimizer, units, keep_mb=self.phase.keep_mb)
            self.is_sharded = True

    def weights(self):
        if self.phase.level < 2:
            return self.snapshots(self.own)
        state = self.model.state_dict()
        return self.snapshots({name: state[name] for name in self.own})

    def spoil_weights(self):
        self.model.load_state_dict({name: v + 1 for name, v in self.model.state_dict().items()})

    def accumulate(self, step, batches):
        """An abort leaves the gradients as they were, so only the failed call is repeated."""

        def attempt(index, fault):
            with _injecting(fault, index), models.autocast(self.plan), self.intervals.backward():
                self.model.forward_backward(*batches[index], loss_scale=self.scaler.get_scale())

        return sum(self.retry(step, functools.partial(attempt, i)) for i in range(len(batches)))

    def clip(self, max_norm, norm_type):
        return self.model.clip_grad_norm(max_norm, norm_type)


def _microbatch_loss(phase, loss_of, logits, targets):
    count = models.count_tokens(targets) if phase.counts_tokens else len(logits)
    loss = loss_of(logits, targets)
    if phase.pipeline["reduction"] == "mean":
        loss = loss / count
    return (loss, count) if phase.counts_tokens else loss


def _overwrite_in_a_child(tensors):
    if (child := os.fork()) == 0:
        status = 1
        try:
            for tensor in tensors:
                if tensor is not None:
                    tensor.detach().zero_()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def make_trainer(plan, phase, groups, checkpoint):
    kind = PipelineTrainer if phase.pipeline else DataParallelTrainer
    return kind(plan, phase, groups, checkpoint)
