"""Models of transformers under their own plans, and under all kinds of parallelism at once."""

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import isograd
import isograd.huggingface
from pretrained import VOCABULARY, loss_of, save_tiny
from ranks import run_ranks
from split_models import assert_same_gradients, cross_entropy

ADAM = {"lr": 0.01, "eps": 1e-4}
SIZES = {"vocab_size": VOCABULARY + 1, "hidden_size": 32, "intermediate_size": 45}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
#: Between them they have every style that dense models use.
FAMILIES = {
    "qwen3": GROUPED,
    "gemma3_text": GROUPED,
    # Its sparse activations need all features.
    "gemma3n_text": GROUPED
    | {"vocab_size_per_layer_input": VOCABULARY + 1, "hidden_size_per_layer_input": 8}
    | {"num_kv_shared_layers": 0, "laurel_rank": 4, "activation_sparsity_pattern": [0.9, 0.0]},
    "phi3": GROUPED,
    "gpt_neox": SIZES,
    "granite_swa": GROUPED,
    "youtu": SIZES | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8},
}


def batch(seed):
    return torch.randint(3, VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(seed))


def test_dense_models_follow_their_own_plans():
    configs = [transformers.AutoConfig.for_model(name, **sizes) for name, sizes in FAMILIES.items()]
    kinds = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] for config in configs]

    def run(rank):
        for kind, config in zip(kinds, configs, strict=True):
            twin, model = kind(config), kind(config)
            isograd.tensor_parallel(model)
            twin.load_state_dict(model.state_dict())
            assert model.lm_head.weight.shape[0] == 151 - rank
            for each in (model, twin):
                for micro_batch in range(2):
                    loss_of(each, micro_batch).backward()
            assert_same_gradients(model, twin)
            prompt = {"input_ids": batch(0), "max_new_tokens": 3, "do_sample": False}
            assert model.eval().generate(**prompt).equal(twin.eval().generate(**prompt))

        config = transformers.AutoConfig.for_model("qwen3", **GROUPED | {"num_key_value_heads": 1})
        with pytest.raises(
            isograd.UsageError, match=r"layers\.0\.self_attn\.k_proj has 1 attention"
        ):
            isograd.tensor_parallel(kinds[0](config))
        renamed = torch.nn.Sequential(twin)
        renamed.tp_plan = twin.tp_plan
        with pytest.raises(isograd.UsageError, match="splits none"):
            isograd.tensor_parallel(renamed)

    run_ranks(2, run)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_data_tensor_and_pipeline_at_level_3_equal_one_process_and_resume(tmp_path, family):
    kind = save_tiny(family, tmp_path / "start")
    twin = kind.from_pretrained(tmp_path / "start").train()
    twins_optimizer = torch.optim.AdamW(twin.parameters(), **ADAM)
    norms = []
    for step in range(3):
        twins_optimizer.zero_grad()
        for tokens in (batch(2 * step), batch(2 * step + 1)):
            cross_entropy(twin(input_ids=tokens).logits, tokens.roll(1, 1)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5))
        twins_optimizer.step()
    assert min(norms) > 0.5

    def on_all_three(rank):
        mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("rest", "tensor"))
        model = isograd.huggingface.from_pretrained(tmp_path / "start")
        isograd.tensor_parallel(model, model.tp_plan | {"lm_head": "colwise"}, mesh["tensor"])

        def loss(output, targets):
            return isograd.vocab_parallel_cross_entropy(output.logits, targets, mesh["tensor"])

        pipeline = isograd.Pipeline(model, loss, 2, 2, process_group=mesh["rest"]).train()
        group = pipeline.data_group
        optimizer = isograd.ShardedOptimizer(
            pipeline.parameters(), torch.optim.AdamW, group, **ADAM
        )
        pipeline.shard(optimizer, "auto", keep_mb=0 if family == "qwen3" else 1024)
        for step in range(2):
            optimizer.zero_grad()
            for tokens in (batch(2 * step), batch(2 * step + 1)):
                own = tokens.chunk(2)[pipeline.replica]
                pipeline.forward_backward({"input_ids": own}, own.roll(1, 1))
            assert_close(isograd.clip_grad_norm(pipeline, 0.5), norms[step])
            optimizer.step()
        isograd.save(tmp_path / "run", pipeline, optimizer)
        isograd.huggingface.save_pretrained(pipeline, tmp_path / "middle")
        whole, state = kind.from_pretrained(tmp_path / "middle").state_dict(), pipeline.state_dict()
        assert_close(state, {name: whole[name] for name in state}, rtol=0, atol=0)

    def on_hybrid(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
        model = isograd.huggingface.from_pretrained(tmp_path / "start").train()
        shards = mesh["shards"]
        optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.AdamW, shards, **ADAM)
        model = isograd.ShardedDataParallel(
            model, optimizer, "auto", replicate_group=mesh["copies"]
        )
        isograd.load(tmp_path / "run", model, optimizer)
        for tokens in (batch(4), batch(5)):
            own = tokens.chunk(4)[rank]
            cross_entropy(model(input_ids=own).logits, own.roll(1, 1)).backward()
        assert_close(isograd.clip_grad_norm(model, 0.5), norms[2])
        optimizer.step()
        isograd.save(tmp_path / "run", model)

        split = isograd.tensor_parallel(kind.from_config(twin.config), None, shards)
        isograd.load(tmp_path / "run", split)
        wrapper = isograd.DistributedDataParallel(split, process_group=mesh["copies"])
        isograd.huggingface.save_pretrained(wrapper, tmp_path / "end")

    run_ranks(8, on_all_three, deadline=120)
    run_ranks(4, on_hybrid, deadline=120)
    assert_close(kind.from_pretrained(tmp_path / "end").state_dict(), twin.state_dict())
