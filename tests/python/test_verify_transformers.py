"""verify on a Qwen3, whose q_norm and k_norm get partial gradients under tensor parallelism."""

import functools

import torch
from transformers import Qwen3ForCausalLM
from transformers.distributed import DistributedConfig

import isograd
from pretrained import loss_of, save_tiny
from ranks import run_ranks


def test_the_tensor_parallelism_of_transformers_and_ours(tmp_path):
    save_tiny("qwen3", tmp_path)
    whole = functools.partial(Qwen3ForCausalLM.from_pretrained, tmp_path)

    def theirs():
        return whole(distributed_config=DistributedConfig(tp_size=2))

    def ours():
        return isograd.tensor_parallel(isograd.huggingface.from_pretrained(tmp_path))

    def verify(make_parallel, count, max_norm=None):
        def step(model):
            for batch in range(count):
                (loss_of(model, batch) / count).backward()
            return max_norm and torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)

        options = {"make_parallel": make_parallel, "microbatches": count, "max_norm": max_norm}
        return isograd.verify(whole, loss_of, step=step, replicas=1, **options)

    def rank_main(_rank):
        return verify(ours, 2, max_norm=0.1), verify(theirs, 1), verify(theirs, 2)

    native, once, accumulated = run_ranks(2, rank_main, deadline=120)[0]
    assert native.ok, native
    assert once.ok, once
    # transformers 5.27 all-reduces `.grad` after each backward pass.
    assert {each.name: each.cause for each in accumulated.differences if each.of == "gradient"} == {
        f"model.layers.{layer}.self_attn.{norm}.weight": "summed_again"
        for layer in range(2)
        for norm in ("q_norm", "k_norm")
    }, accumulated
