"""The folders of `huggingface.save_pretrained`, against transformers' and PEFT's own."""

import contextlib
import json
import logging
import resource
import signal
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import (
    BertForMaskedLM,
    GPT2LMHeadModel,
    GPTNeoXForCausalLM,
    LlamaForCausalLM,
    MixtralForCausalLM,
    T5ForConditionalGeneration,
)

import isograd
from isograd.huggingface._save import publish, save_pretrained
from ranks import run_ranks

SIZES = {"vocab_size": 200, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SETTINGS = {
    LlamaForCausalLM: {"intermediate_size": 32, "tie_word_embeddings": True},
    GPT2LMHeadModel: {"n_positions": 8, "bos_token_id": 0, "eos_token_id": 0},
    GPTNeoXForCausalLM: {"intermediate_size": 32},
    BertForMaskedLM: {"intermediate_size": 32},
    T5ForConditionalGeneration: {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 1},
    MixtralForCausalLM: {"intermediate_size": 8, "num_key_value_heads": 2},
}


def make(model_class=LlamaForCausalLM, seed=0, **settings):
    torch.manual_seed(seed)
    return model_class(model_class.config_class(**SIZES | SETTINGS[model_class] | settings))


def wrapped(model, level):
    if level < 2:
        return isograd.DistributedDataParallel(model)
    optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.SGD)
    return isograd.ShardedDataParallel(model, optimizer, "auto" if level == 3 else ())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def names_in(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*"))


def weights_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@contextlib.contextmanager
def no_warning():
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    transformers.logging.add_handler(handler)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
    transformers.logging.get_logger().removeHandler(handler)
    assert [record.getMessage() for record in records] == []


def assert_opens_as(folder, expected):
    with no_warning():
        opened = type(expected).from_pretrained(folder)
    assert_same(opened.state_dict(), expected.state_dict())


def test_sharded_models_of_six_families_give_transformers_own_folder(tmp_path):
    def run(rank):
        for model_class in SETTINGS:
            model = wrapped(make(model_class), 3)
            publish(model, tmp_path / model_class.__name__, max_shard_bytes=60_000)

    run_ranks(3, run)
    for model_class in SETTINGS:
        folder, own, model = tmp_path / model_class.__name__, tmp_path / "own", make(model_class)
        assert_opens_as(folder, model)
        assert len(list(folder.glob("model-*-of-*.safetensors"))) > 1
        # Mixtral's published experts are separate tensors, and the model's are one.
        model.save_pretrained(own, save_original_format=model_class is not MixtralForCausalLM)
        assert_same(weights_in(folder), weights_in(own))
        for name in ["config.json", *["generation_config.json"] * model.can_generate()]:
            assert (folder / name).read_text() == (own / name).read_text()


def test_every_layout_gives_the_same_folder(tmp_path):
    def pipeline_of(model, shared):
        return isograd.Pipeline(model, nn.functional.mse_loss, 2, shared=shared)

    def run(rank):
        layouts = [make(), *(wrapped(make(), level) for level in (0, 2, 3))]
        layouts += [pipeline_of(make(), shared) for shared in ("replicate", "transmit")]
        for index, model in enumerate(layouts):
            save_pretrained(model, tmp_path / str(index), dtype=torch.bfloat16)
        assert layouts[0].config.dtype is None

    run_ranks(2, run)
    contents = [{f.name: f.read_bytes() for f in each.iterdir()} for each in tmp_path.iterdir()]
    assert contents == [contents[0]] * 6
    assert "lm_head.weight" not in weights_in(tmp_path / "0")
    assert_opens_as(tmp_path / "0", make().bfloat16())


def test_modules_that_need_float32_keep_it(tmp_path):
    model = make(T5ForConditionalGeneration)
    model.save_pretrained(tmp_path / "own")
    save_pretrained(model, tmp_path / "ours", dtype=torch.float16)
    assert_opens_as(tmp_path / "ours", model.from_pretrained(tmp_path / "own", dtype=torch.float16))
    assert {each.dtype for each in weights_in(tmp_path / "ours").values()} == {
        torch.float16,
        torch.float32,
    }


def test_a_tie_that_the_config_lacks_gets_a_copy(tmp_path):
    model = make(tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    save_pretrained(model, tmp_path)
    assert_opens_as(tmp_path, model)


def test_the_users_files_stay_and_stale_weights_go(tmp_path):
    make(seed=1, vocab_size=300).save_pretrained(tmp_path, max_shard_size=60_000)
    (tmp_path / "checkpoint-5").mkdir()
    kept = ["tokenizer.json", "checkpoint-5/model.safetensors", "model-best.safetensors"]
    kept += ["model.fp16-00001-of-00002.safetensors"]
    for name in kept:
        (tmp_path / name).write_text(name)
    others = [*kept, "checkpoint-5", "config.json", "generation_config.json"]

    for seed, limit in enumerate([100_000, 100_000, 10**9, 100_000]):
        publish(make(seed=seed), tmp_path, max_shard_bytes=limit)
        assert_opens_as(tmp_path, make(seed=seed))
        shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
        weights = ["model.safetensors"] if seed == 2 else [*shards, "model.safetensors.index.json"]
        assert names_in(tmp_path) == sorted(others + weights)
    assert [(tmp_path / name).read_text() for name in kept] == kept


def test_one_ranks_failure_reaches_all_and_leaves_the_folder(tmp_path):
    folder = tmp_path / "model"
    save_pretrained(make(seed=1), folder)
    (tmp_path / "file").touch()
    before = names_in(tmp_path)

    def run(rank):
        model = wrapped(make(), 3)
        with pytest.raises(isograd.UsageError, match="rank 1: dtype must be"):
            save_pretrained(model, folder, dtype=[None, torch.int8][rank])
        with pytest.raises(isograd.UsageError, match="the same dtype"):
            save_pretrained(model, folder, dtype=[None, torch.half][rank])
        with pytest.raises(isograd.UsageError, match="it is not a folder"):
            save_pretrained(model, tmp_path / "file")
        with pytest.raises(isograd.UsageError, match="but got a Linear"):
            save_pretrained(wrapped(nn.Linear(1, 1), 0), folder)
        if rank == 1:
            # Enough for this rank's part of the weights, but not for a shard in float64.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (160_000, resource.RLIM_INFINITY))
        for path in (folder, tmp_path / "new"):
            with pytest.raises(isograd.Error, match=r"rank 1: Could not write .*model-00002"):
                publish(model, path, dtype=torch.float64, max_shard_bytes=200_000)
        model.module.generation_config.temperature = [1.0, 0.5][rank]
        with pytest.raises(isograd.UsageError, match=r"(?s)rank 1: .*temperature"):
            save_pretrained(model, folder)

    run_ranks(2, run)
    assert names_in(tmp_path) == before
    assert_opens_as(folder, make(seed=1))


def lora(**settings):
    return peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **settings)


ADAPTERS = {
    "lora": lambda: lora(task_type="CAUSAL_LM"),
    "dora": lambda: lora(use_dora=True, modules_to_save=["input_layernorm"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def adapted(kind):
    model = peft.get_peft_model(make(), ADAPTERS[kind]())
    if kind == "lora":
        model.add_adapter("second", lora(r=2))
    return model


def test_adapters_are_those_that_peft_writes(tmp_path):
    def run(rank):
        for kind in ("lora", "dora"):
            save_pretrained(wrapped(adapted(kind), 3), tmp_path / kind)
        model = wrapped(adapted("prompt"), 3)
        with pytest.raises(isograd.UsageError, match="gathered"):
            save_pretrained(model, tmp_path / "prompt")
        with model.gathered():
            save_pretrained(model, tmp_path / "prompt")

    run_ranks(3, run)
    for kind in ADAPTERS:
        folder, own, model = tmp_path / kind, tmp_path / "own" / kind, adapted(kind).eval()
        model.save_pretrained(own)
        (own / "README.md").unlink()
        assert names_in(folder) == names_in(own)
        for config in own.rglob("adapter_config.json"):
            ours = folder / config.relative_to(own)
            assert json.loads(ours.read_text()) == json.loads(config.read_text())
            assert_same(weights_in(ours.parent), weights_in(config.parent))
        with no_warning():
            opened = peft.PeftModel.from_pretrained(make(), folder)
        tokens = torch.arange(5).view(1, 5)
        assert_same(opened(tokens).logits, model(tokens).logits)


def test_an_adapter_that_transformers_has_added_is_saved_alone(tmp_path):
    model = make()
    model.add_adapter(lora())
    save_pretrained(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "own")
    assert names_in(tmp_path / "ours") == ["adapter_config.json", "adapter_model.safetensors"]
    assert_same(weights_in(tmp_path / "ours"), weights_in(tmp_path / "own"))


def test_a_merged_model_is_not_mixed_with_its_adapter(tmp_path):
    model = peft.get_peft_model(make(), lora())
    with pytest.raises(isograd.UsageError, match="has PEFT's layers"):
        save_pretrained(model.get_base_model(), tmp_path)
    save_pretrained(model, tmp_path)
    merged = model.merge_and_unload()
    with pytest.raises(isograd.UsageError, match="holds an adapter"):
        save_pretrained(merged, tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    save_pretrained(merged, tmp_path)
    assert_opens_as(tmp_path, merged)


def test_a_checkpoints_folder_is_refused_and_stays(tmp_path):
    isograd.save(tmp_path, make(), extra=7)
    with pytest.raises(isograd.UsageError, match="would read its manifest"):
        save_pretrained(make(), tmp_path)
    assert isograd.load(tmp_path, make()) == 7


def test_frozen_weights_that_a_checkpoint_lacks_must_not_be_on_the_meta_device(tmp_path):
    model = make()
    model.model.norm.requires_grad_(False)
    isograd.save(tmp_path, model, exclude_frozen=True)
    model.model.norm.to("meta")
    with pytest.raises(isograd.UsageError, match="Give the model its frozen weights"):
        isograd.load(tmp_path, model)
