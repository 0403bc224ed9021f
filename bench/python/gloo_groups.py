"""Gloo groups whose threads are set up as in bench/gloo.cpp."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist


def gloo_groups() -> dict[str, dist.ProcessGroup]:
    """Collective. Groups by the name of their threads' scheduling policy."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    cpus_by_rank: list[set[int]] = [set()] * dist.get_world_size()
    dist.all_gather_object(cpus_by_rank, os.sched_getaffinity(0))

    def make(policy: int) -> dist.ProcessGroup:
        os.sched_setaffinity(0, set.union(*cpus_by_rank))
        os.sched_setscheduler(0, policy, os.sched_param(0))
        group = dist.new_group(backend="gloo")
        assert isinstance(group, dist.ProcessGroup)
        return group

    # Gloo's threads inherit their affinity and policy from the thread that starts them.
    with ThreadPoolExecutor(1) as thread:
        policies = {"default": os.SCHED_OTHER, "SCHED_BATCH": os.SCHED_BATCH}
        return {name: thread.submit(make, policy).result() for name, policy in policies.items()}
