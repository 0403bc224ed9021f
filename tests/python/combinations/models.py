"""The model, batches and loss of a plan. Ranks and the reference share them; none uses isograd."""

import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_LENGTH = 3
_PADDING = -100
_HEAD_WIDTH = 3


class InjectedError(RuntimeError):
    pass


class Probe(torch.autograd.Function):
    """An identity at the input of each block, which can raise there and notes when backward ran."""

    # The (layer, moment) at which to raise, once.
    fault = None
    last_backward_ns = 0

    @staticmethod
    def forward(ctx, hidden, layer):
        ctx.layer = layer
        in_backward = torch._C._current_graph_task_id() != -1
        Probe._reach(layer, "recompute" if in_backward else "forward")
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        Probe.last_backward_ns = time.time_ns()
        Probe._reach(ctx.layer, "backward")
        return gradient, None

    @staticmethod
    def _reach(layer, moment):
        if Probe.fault == (layer, moment):
            Probe.fault = None
            raise InjectedError(f"{moment} of layer {layer}")


class Body(nn.Module):
    """One of `features.LAYERS`. A `route` for each row makes the graph depend on the batch."""

    def __init__(self, kind, width):
        super().__init__()
        self.kind = kind
        match kind:
            case "linear" | "skipped" | "detached" | "called twice":
                self.layer = nn.Linear(width, width)
            case "mlp" | "large mlp":
                inner = (13_001 if kind == "mlp" else 200_000) // width
                self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
            case "heads":
                self.num_heads = 6
                inner = self.num_heads * _HEAD_WIDTH
                self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
                # All heads share it, so a rank with some of them has a part of its gradient.
                self.norm = nn.RMSNorm(_HEAD_WIDTH, eps=0.1)
            case "norm":
                self.layer = nn.LayerNorm(width)
            case "batch norm":
                self.layer = nn.BatchNorm1d(width)
            case "experts":
                self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
            case "channels last":
                self.layer = nn.Conv2d(width, width, (3, 1), padding=(1, 0))
                self.layer.to(memory_format=torch.channels_last)
            case "odd shapes":
                self.transposed = nn.Parameter((torch.randn(width, width) / width).t())
                self.scalar = nn.Parameter(torch.tensor(0.7))
                self.unused = nn.Parameter(torch.randn(5000))

    def forward(self, hidden, route):
        odd = bool(route.sum() % 2)
        match self.kind:
            case "linear" | "norm":
                return self.layer(hidden).view(hidden.shape)
            case "mlp" | "large mlp":
                return hidden + self.down(torch.tanh(self.up(hidden)))
            case "heads":
                heads = self.up(hidden).unflatten(-1, (self.num_heads, _HEAD_WIDTH))
                return hidden + self.down(self.norm(heads).softmax(-1).flatten(-2))
            case "batch norm":
                return self.layer(hidden.transpose(1, 2)).transpose(1, 2) + hidden
            case "skipped":
                return hidden + self.layer(hidden) if odd else hidden * 1
            case "detached":
                return self.layer(hidden.detach() if odd else hidden)
            case "called twice":
                return self.layer(torch.tanh(self.layer(hidden)))
            case "channels last":
                image = hidden.transpose(1, 2)[..., None]
                return hidden + self.layer(image)[..., 0].transpose(1, 2)
            case "odd shapes":
                return hidden + self.scalar * (hidden @ self.transposed)
            case "no weights":
                return functional.leaky_relu(hidden, 0.3)
            case "experts":
                for index, expert in enumerate(self.experts):
                    if (chosen := route == index).any():
                        hidden = hidden + expert(hidden) * chosen[:, None, None]
                return hidden * 1
        raise ValueError(self.kind)


class Block(nn.Module):
    def __init__(self, index, body, checkpoint_mode):
        super().__init__()
        self.index, self.body, self.checkpoint_mode = index, body, checkpoint_mode

    def forward(self, pair):
        hidden, route = pair
        if self.checkpoint_mode is None or not torch.is_grad_enabled():
            return self._compute(hidden, route), route
        reentrant = self.checkpoint_mode == "reentrant"
        if reentrant and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        return checkpoint(self._compute, hidden, route, use_reentrant=reentrant), route

    def _compute(self, hidden, route):
        hidden = self.body(Probe.apply(hidden, self.index), route)
        return hidden * torch.tanh(hidden).square().add(1).rsqrt()


class Embedding(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.table = nn.Embedding(plan.words, plan.width, sparse=plan.sparse)
        nn.init.normal_(self.table.weight, std=0.4)

    def forward(self, pair):
        tokens, route = pair
        return self.table(tokens), route


class Head(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.has_side_loss, self.edits_itself = plan.side_loss, plan.edits_itself
        self.linear = nn.Linear(plan.width, plan.words)

    def forward(self, pair):
        if self.edits_itself:
            self.linear.bias.data.clamp_(-0.05, 0.05)
        logits = self.linear(pair[0])
        if self.has_side_loss:
            self.side_loss = functional.linear(pair[0], self.linear.weight).tanh().sum() / 100
        return logits


class Counting(torch.optim.Optimizer):
    """Keeps a count in its groups, which every rank and every checkpoint must get."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=group["lr"] / group["steps"])


def optimizer_class(plan):
    return Counting if plan.optimizer == "Counting" else getattr(torch.optim, plan.optimizer)


class Box:
    """A pair that is none of the containers that torch knows."""

    def __init__(self, hidden, route):
        self.hidden, self.route = hidden, route

    def __getitem__(self, index):
        return (self.hidden, self.route)[index]


def build(plan):
    torch.manual_seed(plan.seed)
    layers = [Embedding(plan)]
    for index, (kind, checkpoint_mode) in enumerate(plan.layers, 1):
        if kind == "shared":
            body = layers[1].body if index > 1 else Body("linear", plan.width)
        else:
            body = Body(kind, plan.width)
        layers.append(Block(index, body, checkpoint_mode))
    for layer in layers * plan.boxed:
        layer.register_forward_hook(lambda module, inputs, pair: Box(*pair))
    model = nn.Sequential(*layers, Head(plan)).to(plan.dtype)
    tie(plan, model)
    return model


def tie(plan, model):
    if plan.tied:
        model[-1].linear.weight = model[0].table.weight


def parameter_groups(plan, parameters):
    """The optimizer's two groups, out of the given parameters by name."""
    first, second = ([p for n, p in parameters.items() if plan.groups[n] == i] for i in (0, 1))
    return {"params": first}, {"params": second, "lr": plan.options.get("lr", 1) / 2}


def freeze(parameters, step):
    for name, parameter in parameters.items():
        parameter.requires_grad_(name not in step.frozen)


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def decay_learning_rates(optimizer):
    for group in optimizer.param_groups:
        group["lr"] *= 0.9


def tensors_of(plan, batch):
    """The inputs (tokens, route) and the targets (labels, weights)."""
    generator = torch.Generator().manual_seed(batch.seed)

    def draw(high, *shape):
        return torch.randint(high, (batch.rows, *shape), generator=generator)

    labels = draw(plan.words, _LENGTH)
    labels[:, 1:][draw(3, _LENGTH - 1) == 0] = _PADDING
    weights = torch.full((batch.rows, 1), torch.inf if batch.overflows else 1.0)
    return (draw(plan.words, _LENGTH), draw(1 + batch.seed % 3)), (labels, weights)


def count_tokens(targets):
    return int((targets[0] != _PADDING).sum())


def summed_loss(logits, targets, cross_entropy=functional.cross_entropy):
    labels, weights = targets
    logits = logits.float() if logits.dtype == torch.bfloat16 else logits
    losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return (losses.view(labels.shape) * weights).sum()


def autocast(plan):
    # A unit empties autocast's cache, which changes how a weight's uses are rounded and added.
    has_units = any(phase.level == 3 for phase in plan.phases)
    return torch.autocast("cpu", torch.bfloat16, plan.autocast, cache_enabled=not has_units)


def data_parallel_loss(plan, step, model, inputs, targets, loss_of=summed_loss):
    """The loss of one pass, on a wrapper or on the plain model."""
    with autocast(plan):
        loss = loss_of(model(inputs), targets) / 8
        if plan.side_loss:
            loss = loss + getattr(model, "module", model)[-1].side_loss
        if step.style == "two forwards":
            loss = loss + loss_of(model((inputs[0].flip(1), inputs[1])), targets) / 8
    if step.style == "gradient penalty":
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        (slope,) = torch.autograd.grad(loss, trained[-1:], create_graph=True)
        loss = loss + slope.square().sum()
    return loss
