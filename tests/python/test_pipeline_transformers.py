"""The models of transformers, unmodified, against one process."""

import copy
import gc
import warnings
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import isograd
from ranks import run_ranks

WORDS = 29
LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.2,
}
BART = {"d_model": 16, "dropout": 0.0} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
FAMILIES = {
    "llama": LLAMA | {"tie_word_embeddings": True},
    "mistral": LLAMA | {"sliding_window": 3},
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "gemma2": LLAMA | {"sliding_window": 3},
    "mixtral": LLAMA | {"num_local_experts": 3},
    "gpt2": {"n_embd": 16, "n_layer": 4, "n_head": 2}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    # It registers its modules in another order than it calls them, and draws for LayerDrop.
    "opt": {"hidden_size": 16, "ffn_dim": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
    | {"word_embed_proj_dim": 8, "dropout": 0.0},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2}
    | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    "bart": BART,
}


def make(family, seed=0, **settings):
    settings = (
        FAMILIES[family] | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | settings
    )
    # A long table of positions would fill a stage, and no cut would fall between the blocks.
    settings |= {"vocab_size": WORDS, "max_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(seed)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return auto.from_config(config)


@pytest.fixture(scope="module", autouse=True)
def _imported_before_the_forks():
    for family in FAMILIES:
        make(family)


def batch_of(length, rows=7):
    """Padded on the left, so that the mask matters, and by a different amount in each row."""
    tokens = torch.randint(
        3, WORDS, (rows, length), generator=torch.Generator().manual_seed(length)
    )
    mask = torch.arange(length) >= (torch.arange(rows) % (length - 2))[:, None]
    labels = tokens.masked_fill(~(mask & mask.roll(1, 1)), -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def models_loss(output, labels):
    is_shifted = "encoder_last_hidden_state" not in output
    return output.loss, (labels[:, int(is_shifted) :] != -100).sum()


def share_of(pipeline, batch):
    rows = slice(pipeline.replica, None, pipeline.replicas)
    inputs = transformers.BatchEncoding({name: value[rows] for name, value in batch.items()})
    return inputs, inputs["labels"]


def expect_training(pipeline, reference, lengths=(6, 9)):
    """Returns the names of the stage's parameters."""
    optimizers = [torch.optim.SGD([{"params": m.parameters()}], 0.1) for m in (pipeline, reference)]
    for length in lengths:
        batch = batch_of(length)
        loss = pipeline.forward_backward(*share_of(pipeline, batch))
        expected = reference(**batch).loss
        expected.backward()
        torch.testing.assert_close(loss, expected.detach())
        for name, parameter in pipeline.named_parameters():
            wanted = reference.get_parameter(name).grad
            torch.testing.assert_close({name: parameter.grad}, {name: wanted}, rtol=1e-3, atol=2e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return list(pipeline.state_dict())


def test_every_family_trains_evaluates_and_predicts_as_in_one_process():
    def run(rank):
        names = {}
        for family in FAMILIES:
            pipeline, reference = isograd.Pipeline(make(family), models_loss, 3, 3), make(family)
            names[family] = expect_training(pipeline, reference)
            batch = batch_of(5)
            with torch.inference_mode():
                loss = pipeline.eval().evaluate(batch, batch["labels"])
                torch.testing.assert_close(loss, reference.eval()(**batch).loss)
            inputs = batch if family in ("t5", "bart") else batch["input_ids"]
            output = pipeline(inputs)
            if rank == 2:
                expected = reference(**batch) if inputs is batch else reference(inputs)
                assert type(output) is type(expected)
                torch.testing.assert_close(output.logits, expected.logits, rtol=1e-4, atol=1e-4)
        return names

    stages = run_ranks(3, run)
    for family in FAMILIES:
        whole = make(family).state_dict().keys()
        assert {name for stage in stages for name in stage[family]} == whole
        assert all(len(stage[family]) < len(whole) * 0.6 for stage in stages)


def test_options_and_replicas():
    def run(rank):
        for family, options in (
            ("llama", {"schedule": "interleaved", "recompute": True}),
            ("llama", {"balance": [1, 6], "shared": "transmit"}),
            ("gpt2", {"split_at": "lm_head", "schedule": "gpipe", "recompute": True}),
            ("t5", {"split_at": "decoder"}),
            ("t5", {"schedule": "interleaved", "chunks": 3}),
        ):
            pipeline = isograd.Pipeline(make(family), models_loss, 2, 3, **options)
            names = expect_training(pipeline, make(family))
            if options == {"split_at": "decoder"}:
                sides = {name.partition(".")[0] for name in names if ".block." in name}
                assert sides == {["encoder", "decoder"][pipeline.stage]}

    run_ranks(4, run)


class Scorer(nn.Module):
    """torch.fx traces it, but finds only one layer."""

    def __init__(self):
        super().__init__()
        self.inner = make("qwen3")

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids, attention_mask, labels=labels)


def test_adapters_activation_checkpointing_and_wrappers():
    def adapted(reentrant):
        model = make("llama")
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        config = peft.LoraConfig(
            r=2, task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=["norm"]
        )
        return peft.get_peft_model(model, config)

    def checkpointed():
        model = make("t5")
        model.activation_checkpointing_enable()
        return model

    def run(rank):
        for factory in (lambda: adapted(False), lambda: adapted(True), checkpointed, Scorer):
            expect_training(isograd.Pipeline(factory(), models_loss, 2, 2), factory())
        expect_training(isograd.Pipeline(adapted(False), models_loss, 1, 2), adapted(False), [5])

    run_ranks(2, run)


def test_recomputation_repeats_dropout_and_eval_turns_it_off():
    def run(rank):
        batch, results = batch_of(6), []
        for recompute in False, True:
            model = make("t5", dropout_rate=0.3)
            pipeline = isograd.Pipeline(model, models_loss, 3, 3, recompute=recompute)
            torch.manual_seed(rank)
            loss = pipeline.forward_backward(batch, batch["labels"])
            results.append((loss, [each.grad for each in pipeline.parameters()]))
        torch.testing.assert_close(*results)
        expected = make("t5")(**batch).loss.detach()
        assert abs(loss - expected) > 0.01
        torch.testing.assert_close(pipeline.eval().evaluate(batch, batch["labels"]), expected)

    run_ranks(3, run)


def test_a_rank_drops_the_weights_of_other_stages():
    def run(rank):
        model = make("qwen2")
        weights = {name: weakref.ref(each) for name, each in model.named_parameters()}
        pipeline = isograd.Pipeline(model, models_loss)
        gc.collect()
        alive = {name for name, each in weights.items() if each() is not None}
        assert alive == dict(pipeline.named_parameters()).keys() != weights.keys()
        assert pipeline._unsplit is model
        assert model not in set(pipeline.modules())
        assert model.state_dict().keys() == weights.keys()
        assert model.config.use_cache
        with pytest.raises(isograd.UsageError, match=r"is in part \d of a Pipeline"):
            model(batch_of(4)["input_ids"])
        with pytest.raises(isograd.UsageError, match="Make the model again"):
            isograd.Pipeline(model, models_loss)

        # A construction that fails takes nothing away.
        model = make("qwen2")
        with pytest.raises(isograd.UsageError, match="add up to the model's 7 layers"):
            isograd.Pipeline(model, models_loss, balance=[2, 2])
        expect_training(isograd.Pipeline(model, models_loss), make("qwen2"), [5])

    run_ranks(2, run)


def on_meta(family):
    with torch.device("meta"):
        return make(family)


def test_checkpoints_fill_a_model_from_the_meta_device(tmp_path):
    def run(rank):
        reference = make("llama")
        pipeline = isograd.Pipeline(make("llama"), models_loss, balance=[2, 5])
        expect_training(pipeline, reference)
        isograd.save(tmp_path / "llama", pipeline)
        plain = make("llama", 1)
        isograd.load(tmp_path / "llama", plain)
        torch.testing.assert_close(plain.state_dict(), reference.state_dict())

        with pytest.raises(isograd.UsageError, match=r"(?s)rotary_emb\.inv_freq.*non-persistent"):
            isograd.Pipeline(on_meta("llama"), models_loss)
        model = on_meta("llama")
        model.model.rotary_emb = copy.deepcopy(reference.model.rotary_emb)
        pipeline = isograd.Pipeline(model, models_loss)
        real = {each for each in model.parameters() if not each.is_meta}
        assert real == set(pipeline.parameters()) != set(model.parameters())
        with pytest.raises(isograd.StepAbortedError, match=r"norm\.weight.*Load a checkpoint"):
            pipeline.evaluate(*share_of(pipeline, batch_of(4)))
        isograd.load(tmp_path / "llama", pipeline)
        expect_training(pipeline, reference)

        model = on_meta("llama")
        pipeline = isograd.Pipeline(model, models_loss, initialize=model._init_weights)
        isograd.save(tmp_path / "new", pipeline)
        isograd.load(tmp_path / "new", plain)
        assert plain.lm_head.weight.std().item() == pytest.approx(0.2, abs=0.03)
        expect_training(pipeline, plain)

        with pytest.raises(isograd.UsageError, match="but not on rank 0"):
            isograd.Pipeline(on_meta("gpt2") if rank else make("gpt2"), models_loss)

    run_ranks(2, run)


def test_what_layers_collect_or_cache_is_refused():
    def run(rank):
        pipeline = isograd.Pipeline(make("mixtral", attn_implementation="eager"), models_loss)
        batch = batch_of(4)
        for keyword, cause in (
            ("use_cache", "its argument (cache|past_key_values)"),
            ("output_hidden_states", "'hidden_states'"),
            ("output_attentions", "'attentions'"),
            ("output_router_logits", "'router_logits'"),
        ):
            with pytest.raises(isograd.StepAbortedError, match=f"layers.0 .*{cause}.*{keyword}"):
                pipeline.forward_backward(batch | {keyword: True}, batch["labels"])
        expect_training(pipeline, make("mixtral"), [5])
        for family in "gpt2", "opt", "t5", "bart":
            pipeline = isograd.Pipeline(make(family), models_loss)
            with pytest.raises(isograd.StepAbortedError, match="'hidden_states'"):
                pipeline.evaluate(batch | {"output_hidden_states": True}, batch["labels"])

        pipeline = isograd.Pipeline(make("llama"), lambda output, _: output.loss)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pipeline.evaluate(batch, None)
        assert sum("number of labels" in str(each.message) for each in caught) == rank

    run_ranks(2, run)
