"""Whatever isograd's classes inherit from torch's works, or is refused."""

import ast
import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import _apply_optimizer_in_backward

import isograd
from isograd import DistributedDataParallel
from isograd._torch_ddp import REFUSED
from ranks import run_ranks
from twins import Layers, Twins, backward, batch

TorchWrapper = nn.parallel.DistributedDataParallel

# Inherited methods that use neither torch's reducer nor its state, and so do what they say.
WORK_AS_INHERITED = """
    finalize_backward gather join join_device join_process_group no_sync scatter to_kwargs train
    _active_ddp_module _assign_modules_buffers _build_debug_param_to_name_mapping
    _build_params_for_reducer _check_comm_hook _check_default_group
    _check_global_requires_backward_grad_sync _check_sync_bufs_post_fwd _check_sync_bufs_pre_fwd
    _distributed_broadcast_coalesced _distributed_rank _find_common_rank _get_active_ddp_module
    _get_data_parallel_params _get_parameters _inside_ddp_forward _passing_sync_batchnorm_handle
    _picklable_state _unpicklable_attrs
    _register_fused_optim _set_ddp_sink_clone _set_params_and_buffers_to_ignore_for_model
"""
# Attributes that torch's class keeps for its reducer, or for an argument that isograd does not need
# or refuses. Reading one is an AttributeError.
ABSENT = """
    batched_grad_copy broadcast_bucket_size bucket_bytes_cap_default bucket_bytes_cap_list
    buffer_hook device_mesh is_multi_device_module logger mixed_precision modules_buffers
    named_module_buffers reducer skip_all_reduce_unused_params _accum_grad_hooks
    _authoritative_rank _bucket_config _comm_hooks _ddp_sink_clone _delay_all_reduce_all_params
    _delay_all_reduce_params _delay_grad_buffer _delay_grad_views _has_rebuilt_buckets
    _lazy_init_ran _module_parameters _mp_stream _static_graph_delay_allreduce_enqueued
    _submodule_to_event _use_python_reducer lazy_bucket_allocation
    _require_manual_backward_finalization
"""


def members_of(cls):
    """The names in a class's body, and the attributes that any of its methods sets."""
    nodes = ast.walk(ast.parse(inspect.getsource(cls)))
    stored = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    attributes = {node.attr for node in stored if ast.unparse(node.value) == "self"}
    bookkeeping = {*vars(type("Empty", (), {})), "__annotations__", "_abc_impl"}
    return attributes | set(vars(cls)) - bookkeeping - {"__abstractmethods__", "__orig_bases__"}


def test_every_member_of_torchs_classes_is_classified():
    """If a new release of torch fails this, read the new member, and override or list it."""
    members = members_of(TorchWrapper)
    sampler_members = members_of(torch.utils.data.DistributedSampler)

    def run(_):
        model = DistributedDataParallel(Layers())
        own = {*vars(DistributedDataParallel), *vars(model), *model._modules}
        assert members - own - set(WORK_AS_INHERITED.split()) - set(ABSENT.split()) == set()
        assert [name for name in ABSENT.split() if hasattr(model, name)] == []
        for name in REFUSED:
            with pytest.raises(isograd.UsageError, match=name):
                getattr(model, name)()

        sampler = isograd.DistributedSampler(range(3))
        assert sampler_members - {*vars(type(sampler)), *vars(sampler)} == set()

    run_ranks(1, run)


def fused_optimizer_equals_one_process(rank):
    twins = Twins()
    twins.model._register_fused_optim(torch.optim.SGD, 0.1)
    for step in range(3):
        twins.model.zero_grad()
        backward(twins.model, rank, step)
        twins.run_reference(lambda model, r, step=step: backward(model, r, step), 3)
        torch.optim.SGD(twins.reference.parameters(), 0.1).step()
    torch.testing.assert_close(twins.model.module.state_dict(), twins.reference.state_dict())


def optimizers_in_backward_are_refused(rank):
    module = Layers()
    model = DistributedDataParallel(module)
    _apply_optimizer_in_backward(torch.optim.SGD, [module.b.bias], {"lr": 1})
    for call in lambda: model(batch(rank)), lambda: DistributedDataParallel(module):
        with pytest.raises(isograd.UsageError, match=r"b\.bias has an optimizer in backward"):
            call()

    module = Layers()
    _apply_optimizer_in_backward(torch.optim.SGD, [module.b.bias], {"lr": 1})
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["b.bias"])
    before = module.b.bias.clone()
    backward(DistributedDataParallel(module), rank)
    assert not torch.equal(module.b.bias, before)


def buffers_follow_what_was_asked(rank):
    module = nn.BatchNorm1d(4)
    model = DistributedDataParallel(module)
    module.running_mean.fill_(rank)
    model._sync_buffers()
    assert not module.running_mean.any()

    # Programs turn it off so that one rank can evaluate alone.
    model.broadcast_buffers = False
    with torch.no_grad():
        model(batch(rank))
    with pytest.raises(isograd.UsageError, match="broadcast_buffers"):
        model(batch(rank))
    model.broadcast_buffers = True
    model(batch(rank)).sum().backward()

    # The remedy for that, and for a buffer hook.
    model = DistributedDataParallel(module, broadcast_buffers=False)
    module.register_forward_hook(lambda *_: dist.all_reduce(module.num_batches_tracked))
    module.num_batches_tracked.fill_(rank)
    model(batch(rank)).sum().backward()
    assert module.num_batches_tracked == 1 + 2 + 3


def overrides_are_called_or_refused(rank):
    class Scaled(DistributedDataParallel):
        def _run_ddp_forward(self, x):
            return 2 * super().forward(x)

    class ScaledInForward(Scaled):
        def forward(self, x):
            return self._run_ddp_forward(x)

    with pytest.raises(isograd.UsageError, match="Scaled overrides _run_ddp_forward"):
        Scaled(Layers())
    model = ScaledInForward(Layers())
    assert torch.equal(model(batch(rank)), 2 * model.module(batch(rank)))


def other_remedies_work(rank):
    twins = Twins()
    twins.model._set_static_graph()
    twins.train("ab")
    twins.model = DistributedDataParallel(twins.model.module, process_group=dist.new_group())
    twins.model.register_comm_hook(twins.model.process_group, default_hooks.allreduce_hook)
    twins.exact = False
    twins.train()
    assert copy.deepcopy(twins.model).to_kwargs((rank,), {}, 0) == (((rank,),), ({},))


def the_sampler_is_one_of_torchs(rank):
    sampler = isograd.DistributedSampler(range(7))
    assert isinstance(sampler, torch.utils.data.DistributedSampler)
    assert (sampler.num_samples, sampler.total_size) == ([3, 2, 2][rank], 7)
    sampler.shuffle = False
    assert list(sampler) == list(range(rank, 7, 3))
    with pytest.raises(AttributeError):
        sampler.drop_last = True


def test_torchs_interface_works_or_is_refused():
    def run(rank):
        fused_optimizer_equals_one_process(rank)
        optimizers_in_backward_are_refused(rank)
        buffers_follow_what_was_asked(rank)
        overrides_are_called_or_refused(rank)
        other_remedies_work(rank)
        the_sampler_is_one_of_torchs(rank)

    run_ranks(3, run)
