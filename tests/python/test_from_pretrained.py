"""`huggingface.from_pretrained`, against transformers' own."""

import copy
import re
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.testing import assert_close

import isograd
from isograd.huggingface import from_pretrained
from pretrained import FAMILIES, VOCABULARY, loss_of, save_tiny
from ranks import run_ranks

STOCK = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny("llama", folder)
    return folder


def wrap(model, level):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if level == 0:
        optimizer = torch.optim.SGD(trained, lr=0.1)
    else:
        optimizer = isograd.ShardedOptimizer(trained, torch.optim.SGD, lr=0.1)
    if level < 2:
        return isograd.DistributedDataParallel(model), optimizer
    return isograd.ShardedDataParallel(model, optimizer, "auto" if level == 3 else ()), optimizer


def assert_trains_like(model, stock, level):
    """Collective. The weights are equal at first, and close after two steps."""
    wrapper, optimizer = wrap(model, level)
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_close(dict(model.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)
    assert dict(model.named_parameters()).keys() == dict(stock.named_parameters()).keys()
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    plain = torch.optim.SGD(stock.parameters(), lr=0.1)
    ranks = dist.get_world_size()
    for step in range(0, 2 * ranks, ranks):
        loss_of(wrapper, step + dist.get_rank()).backward()
        for rank in range(ranks):
            (loss_of(stock, step + rank) / ranks).backward()
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
    assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_like_the_stock_model_at_each_level(family, tmp_path):
    model_class = save_tiny(family, tmp_path, max_shard_size="60KB")

    def run(rank):
        for level in range(4):
            model = from_pretrained(tmp_path, model_class)
            stock = model_class.from_pretrained(tmp_path)
            model.train().eval()
            assert all(p.is_meta and p.device.type == "meta" for p in model.parameters())
            assert not any(buffer.is_meta for buffer in model.buffers())
            assert (type(model), model.config) == (type(stock), stock.config)
            assert_trains_like(model, stock, level)

    run_ranks(2, run)


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/thread-self/io").read_text())[1])


def test_a_rank_reads_only_its_part(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=2000,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size

    def run(rank):
        wrap(from_pretrained(tmp_path), 3)  # Imports what the next line needs.
        before = bytes_read()
        wrap(from_pretrained(tmp_path), 3)
        return (bytes_read() - before) / size

    assert all(0.2 < share < 0.3 for share in run_ranks(4, run))


def test_dtypes_and_later_conversions_round_as_in_the_stock_model(tmp_path):
    save_tiny("llama", tmp_path / "wide")
    save_tiny("t5", tmp_path / "narrow", dtype=torch.bfloat16)
    seq2seq = transformers.AutoModelForSeq2SeqLM
    cases = [
        ("wide", transformers.LlamaForCausalLM, {"dtype": torch.bfloat16}, nn.Module.float),
        ("wide", transformers.LlamaForCausalLM, {}, lambda model: model.half().double()),
        ("narrow", seq2seq, {}, lambda model: model),
        ("narrow", seq2seq, {"dtype": "float32"}, nn.Module.float),
        # T5 keeps some of its weights in float32.
        ("narrow", seq2seq, {"dtype": torch.float16}, copy.deepcopy),
    ]

    def run(rank):
        for name, model_class, options, convert in cases:
            model = convert(from_pretrained(tmp_path / name, model_class, **options))
            stock = convert(model_class.from_pretrained(tmp_path / name, **options))
            wrap(model, 3)
            assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)

    run_ranks(2, run)


def test_old_names_are_renamed_and_a_new_head_is_initialised_as_by_transformers(tmp_path):
    save_tiny("bert", tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {
        name.removeprefix("bert.").replace("LayerNorm.weight", "LayerNorm.gamma"): tensor.clone()
        for name, tensor in safetensors.torch.load_file(file).items()
    }
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    classifier = transformers.AutoModelForSequenceClassification

    def run(rank):
        torch.manual_seed(rank)
        model = from_pretrained(tmp_path, classifier, num_labels=3)
        torch.manual_seed(0)
        stock = classifier.from_pretrained(tmp_path, num_labels=3)
        wrap(model, 3)
        assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)

    run_ranks(2, run)


@pytest.mark.parametrize("offset", [0, 1])
def test_weights_that_are_both_in_the_file_are_tied_only_if_equal(tmp_path, offset):
    save_tiny("llama", tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += offset
    safetensors.torch.save_file(tensors, file, {"format": "pt"})

    model = from_pretrained(tmp_path)

    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (offset == 0)


@pytest.mark.parametrize("level", [0, 3])
def test_adapters_that_are_added_or_loaded_afterwards_keep_their_values(llama, tmp_path, level):
    def adapted(model, **options):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))

    adapted(STOCK(llama), init_lora_weights=False).save_pretrained(tmp_path)

    def run(rank):
        for adapt in (
            lambda model: adapted(model, modules_to_save=["norm"]),
            lambda model: peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True),
        ):
            assert_trains_like(adapt(from_pretrained(llama)), adapt(STOCK(llama)), level)

    run_ranks(2, run)


@pytest.mark.parametrize("family", ["llama", "qwen3", "bert", "t5"])
def test_the_vocabulary_can_be_resized_before_wrapping(family, tmp_path):
    model_class = save_tiny(family, tmp_path)

    def run(rank):
        models = from_pretrained(tmp_path, model_class), model_class.from_pretrained(tmp_path)
        for model in models:
            torch.manual_seed(0)
            model.resize_token_embeddings(VOCABULARY + 3)
        assert_trains_like(*models, 3)

    run_ranks(2, run)


def test_verify_takes_the_model(llama):
    assert all(run_ranks(2, lambda _: isograd.verify(lambda: from_pretrained(llama), loss_of).ok))


def test_rank_0_may_have_the_stock_model(llama):
    run_ranks(2, lambda r: assert_trains_like((STOCK, from_pretrained)[r](llama), STOCK(llama), 3))


def test_an_edit_without_values_is_refused_and_works_after_wrapping(llama):
    def shrink(norm):
        norm.weight.data = norm.weight.data[:3]

    def untie(norm):
        norm.weight = nn.Parameter(norm.weight.clone())

    def initialise_and_wrap(model):
        nn.init.trunc_normal_(model.model.norm.weight)
        wrap(model, 3)

    def run(rank):
        for level in (0, 3):
            for edit in (lambda norm: norm.weight.data.zero_(), shrink, untie):
                model = from_pretrained(llama)
                edit(model.model.norm)
                with pytest.raises(isograd.UsageError, match=r"'model\.norm\.weight' was"):
                    wrap(model, level)
        # Newer releases of torch would skip a meta tensor, and older ones edit it.
        with pytest.raises(isograd.UsageError, match=r"cannot be initialised|norm\.weight' was"):
            initialise_and_wrap(from_pretrained(llama))
        model = from_pretrained(llama)
        model.model.norm.weight.data = torch.full((32,), 2.0)
        wrapper, _ = wrap(model, 3)
        with wrapper.gathered():
            model.model.norm.weight.data.add_(1)
        assert model.state_dict()["model.norm.weight"].tolist() == [3] * 32

    run_ranks(2, run)


def test_ranks_with_different_or_changed_files_are_refused_and_can_go_on(tmp_path):
    for seed in range(2):
        save_tiny("llama", tmp_path / str(seed), seed=seed)

    def run(rank):
        with pytest.raises(isograd.UsageError, match="do not have the same files"):
            wrap(from_pretrained(tmp_path / str(rank)), 3)
        with pytest.raises(isograd.UsageError, match="do not have the same files"):
            isograd.Pipeline(from_pretrained(tmp_path / str(rank)), lambda output, _: output.loss)
        model = from_pretrained(tmp_path / str(rank))
        if rank == 1:
            (tmp_path / "1/model.safetensors").write_bytes(b"")
        with pytest.raises(isograd.UsageError, match=r"1/model\.safetensors"):
            wrap(model, 3)
        assert_trains_like(from_pretrained(tmp_path / "0"), STOCK(tmp_path / "0"), 3)

    run_ranks(2, run)


def test_files_that_transformers_converts_are_refused_until_it_has_saved_them(tmp_path):
    settings = FAMILIES["qwen3"][1] | {"num_local_experts": 2}
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings)).save_pretrained(
        tmp_path
    )

    with pytest.raises(isograd.UsageError, match=r"transformers changes '.*experts"):
        from_pretrained(tmp_path)

    STOCK(tmp_path).save_pretrained(tmp_path / "new", save_original_format=False)
    run_ranks(
        2, lambda _: assert_trains_like(from_pretrained(tmp_path / "new"), STOCK(tmp_path), 3)
    )


def test_pickled_weights_devices_and_dora_are_refused(llama, tmp_path):
    stock = STOCK(llama)
    stock.config.save_pretrained(tmp_path)
    torch.save(stock.state_dict(), tmp_path / "pytorch_model.bin")

    with pytest.raises(isograd.UsageError, match=r"pytorch_model\.bin is not a safetensors"):
        from_pretrained(tmp_path)
    with pytest.raises(isograd.UsageError, match="does not take device_map"):
        from_pretrained(llama, device_map="auto")
    with pytest.raises(isograd.UsageError, match="no weights to move"):
        from_pretrained(llama).to("cpu")
    with pytest.raises(isograd.UsageError, match="as DoRA does"):
        peft.get_peft_model(from_pretrained(llama), peft.LoraConfig(use_dora=True))
    assert not STOCK(tmp_path).lm_head.weight.is_meta
