"""One process's part: replays each step in plain torch, and compares with the ranks' records."""

import contextlib

import torch
from torch import nn

from combinations import models

# The relative error that rounding to bfloat16 at other points may cause in a gradient.
_ROUGH = 0.15


class DifferenceError(AssertionError):
    pass


def _require(condition, message):
    if not condition:
        raise DifferenceError(message)


class Reference:
    def __init__(self, plan):
        self.plan, self.model = plan, models.build(plan)
        self.parameters = dict(self.model.named_parameters())
        first_group, self.second_group = models.parameter_groups(plan, self.parameters)
        groups = [first_group, self.second_group] if plan.second_group_at < 0 else [first_group]
        self.optimizer = models.optimizer_class(plan)(groups, **plan.options)
        self.tolerance = 1e-9 if plan.dtype == torch.float64 else 3e-4
        if plan.optimizer == "NAdam":  # torch keeps its mu_product in float32.
            self.tolerance = max(self.tolerance, 1e-6)
        self.has_ranks_weights = True

    def step(self, phase, step, records):
        """Takes the step, given each rank's record of it.

        Returns whether the gradients had to be equal bit for bit.
        """
        outcomes = [(record.aborts, record.loss_scale) for record in records]
        _require(len(set(outcomes)) == 1, f"The ranks' aborts and loss scales are {outcomes}.")
        first = records[0]
        if phase.param_dtype or phase.reduce_dtype:
            # For good, since the optimizer's state keeps the rounding errors.
            self.tolerance = max(self.tolerance, 3e-4)
        models.freeze(self.parameters, step)
        if step.number == self.plan.second_group_at:
            self.optimizer.add_param_group(self.second_group)

        # Only the update shows such gradients, and only roughly.
        is_rough = self.plan.rounds_differently(phase) and first.gradients is None
        before = {name: each.detach().clone() for name, each in self.parameters.items() if is_rough}
        gradients = self._zeros_left(phase, step, first.aborts)
        self.model.zero_grad()
        gradients |= self._gradients(phase, step, first.loss_scale)
        finite = all(gradient.isfinite().all() for gradient in gradients.values())
        bitwise = False
        if finite and first.gradients is not None:
            bitwise = self._is_bitwise(phase, step)
            # Going on with the ranks' values keeps rounding from building up.
            gradients |= self._compare_gradients(phase, records, gradients, bitwise)

        trained = set(models.parameters_of(self.optimizer))
        for name, gradient in gradients.items():
            parameter = self.parameters[name]
            scale = first.loss_scale if parameter in trained else 1
            parameter.grad = torch.empty_like(parameter).copy_(gradient / scale)
        if finite:
            if step.clip:
                self._clip(phase, step, records, _ROUGH if is_rough else self.tolerance)
            self.optimizer.step()
        models.decay_learning_rates(self.optimizer)
        self.has_ranks_weights = first.weights is not None
        if self.has_ranks_weights:
            moves = [float((self.parameters[n].detach() - before[n]).abs().max()) for n in before]
            self._compare_weights(phase, records, slack=_ROUGH * max(moves, default=0))
        return bitwise

    def _zeros_left(self, phase, step, aborts):
        """What zero_grad(set_to_none=False) leaves. An abort outside a pipeline clears that too."""
        kept = (
            step.clearing == "zero"
            and step is not phase.steps[0]
            and step.number > self.plan.second_group_at
            and (phase.pipeline or not aborts)
        )
        return {
            name: torch.zeros_like(parameter.grad)
            for name, parameter in self.parameters.items()
            if kept and parameter.grad is not None and self.plan.groups[name] is not None
        }

    def _gradients(self, phase, step, scale):
        batches = [[models.tensors_of(self.plan, batch) for batch in own] for own in step.batches]
        if phase.pipeline:
            return self._pipeline_gradients(phase, batches, scale)
        # Adds the replicas' own sums in rank order, and divides once.
        totals = {}
        with (
            self._cast(phase.param_dtype, totals) if phase.param_dtype else contextlib.nullcontext()
        ):
            for own in batches:
                for inputs, targets in own:
                    loss = models.data_parallel_loss(self.plan, step, self.model, inputs, targets)
                    (loss * scale).backward()
                self._move_gradients_to(totals)
        tokens = sum(models.count_tokens(targets) for own in batches for _, targets in own)
        divisor = max(tokens, 1) if step.count_samples else phase.replicas
        return {name: total / divisor for name, total in totals.items()}

    @contextlib.contextmanager
    def _cast(self, dtype, totals):
        """Has the model compute in `dtype`, and adds each gradient to `totals` as it arrives."""
        norms = [each for each in self.model.modules() if isinstance(each, nn.BatchNorm1d)]
        spared = {parameter for each in norms for parameter in each.parameters()}
        masters = {each: each.data for each in self.parameters.values() if each not in spared}
        for parameter in masters:
            parameter.data = parameter.data.to(dtype)
        hooks = [
            each.register_post_accumulate_grad_hook(lambda _: self._move_gradients_to(totals))
            for each in masters
            if each.requires_grad
        ]
        yield
        for hook in hooks:
            hook.remove()
        for parameter, master in masters.items():
            is_unedited = parameter.data == master.to(dtype)
            parameter.data = master.copy_(torch.where(is_unedited, master, parameter.data))

    def _pipeline_gradients(self, phase, batches, scale):
        """Each call adds the gradient of its mean loss. BatchNorm sees a micro-batch at a time."""
        totals = {}
        for call in zip(*batches, strict=True):
            count = 0
            for inputs, targets in call:
                rows = len(inputs[0])
                count += models.count_tokens(targets) if phase.counts_tokens else rows
                pieces = min(phase.pipeline["microbatches"], rows)
                split = [tensor.tensor_split(pieces) for tensor in (*inputs, *targets) if pieces]
                for tokens, route, *wanted in zip(*split, strict=True):
                    with models.autocast(self.plan):
                        loss = models.summed_loss(self.model((tokens, route)), wanted)
                    (loss * scale).backward()
            self._move_gradients_to(totals, factor=1 / max(count, 1))
        return totals

    def _move_gradients_to(self, totals, factor=1):
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                term = parameter.grad.to_dense().to(self.plan.dtype) * factor
                totals[name] = totals[name] + term if name in totals else term
                parameter.grad = None

    def _is_bitwise(self, phase, step):
        """isograd promises the same bits if sums keep rank order and each rank adds one term."""
        return (
            self.has_ranks_weights
            and (phase.transport == "auto" or phase.exact)
            and not (phase.pipeline or phase.styles or phase.copies)
            and not phase.reduce_dtype
            and all(len(own) == 1 for own in step.batches)
            and not self.plan.sparse
            and "reentrant" not in self.plan.checkpoints
        )

    def _compare_gradients(self, phase, records, wanted, bitwise):
        """Returns the ranks' gradients."""
        tolerance = _ROUGH if self.plan.rounds_differently(phase) else self.tolerance
        largest = max((float(gradient.abs().max()) for gradient in wanted.values()), default=0)
        found = self._agreed(phase, [record.gradients for record in records], "gradient")
        for name, gradient in found:
            if gradient is None:
                _require(name not in wanted, f"The gradient of {name} is missing.")
                continue
            _require(name in wanted, f"{name} has a gradient, but none in one process.")
            error = float((gradient - wanted[name]).abs().max())
            _require(
                error <= (0 if bitwise else tolerance * largest),
                f"The gradient of {name} is off by {error:.3g}. The largest is {largest:.3g}.",
            )
        return {name: gradient for name, gradient in found if gradient is not None}

    def _clip(self, phase, step, records, tolerance):
        # A pipeline clips all of its parameters, and returns the norm as a float32.
        clips_all = phase.pipeline or step.clips_model
        clipped = self.model.parameters() if clips_all else models.parameters_of(self.optimizer)
        tolerance = max(tolerance, 1e-6 if phase.pipeline else 0)
        norm = float(nn.utils.clip_grad_norm_(list(clipped), *step.clip))
        norms = [
            record.norm
            for position, record in enumerate(records)
            if position // phase.tensor_ranks not in step.joined
        ]
        _require(
            all(abs(each - norm) <= tolerance * norm for each in norms),
            f"The ranks' norms are {norms}, not {norm}.",
        )

    def _compare_weights(self, phase, records, slack):
        """Also takes the ranks' weights over."""
        self._agreed(phase, [record.buffers for record in records], "buffer")
        found = self._agreed(phase, [record.weights for record in records], "weight")
        absent = self.parameters.keys() - dict(found).keys()
        _require(not absent, f"No rank has {absent}.")
        for name, weight in found:
            error = float((weight - self.parameters[name].detach()).abs().max())
            _require(
                error <= slack + self.tolerance / 10 * max(1, float(weight.abs().max())),
                f"The weight {name} is off by {error:.3g}.",
            )
        with torch.no_grad():
            for name, weight in found:
                self.parameters[name].copy_(weight)

    def _agreed(self, phase, snapshots_by_rank, what):
        """Each stage's (name, whole tensor or None), once all copies have the same bits."""
        digests = [{n: s and s.digest for n, s in own.items()} for own in snapshots_by_rank]
        width, stage_size = phase.tensor_ranks, phase.tensor_ranks * phase.replicas
        for rank, own in enumerate(digests):
            first = rank - rank % stage_size + rank % width
            different = sorted({name for name, _ in own.items() ^ digests[first].items()})
            _require(not different, f"Ranks {first} and {rank} differ in the {what}s {different}.")
        return [
            (name, self._joined(name, [own[name] for own in snapshots_by_rank[first:][:width]]))
            for first in range(0, phase.size, stage_size)
            for name in snapshots_by_rank[first]
        ]

    def _joined(self, name, parts):
        """The tensor of which the tensor ranks have these slices, or these copies."""
        if not any(parts):
            return None
        _require(all(parts), f"Only some tensor ranks have a gradient for {name}.")
        values = [part.values for part in parts]
        for dimension, size in enumerate(self.parameters.get(name, values[0]).shape):
            if any(each.shape[dimension] != size for each in values):
                return torch.cat(values, dimension)
        _require(len({part.digest for part in parts}) == 1, f"The tensor ranks differ in {name}.")
        return values[0]
