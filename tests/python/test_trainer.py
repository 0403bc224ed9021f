"""isograd's Trainer, against transformers' own in one process."""

import contextlib
import os
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
)

import isograd
from frameworks import (
    ADAM,
    MAX_NORM,
    MICRO_BATCHES,
    ROWS_PER_STEP,
    TOKENS,
    WIDTH,
    LanguageModel,
    alone,
    assert_close,
    every_level,
    expect_level,
    launch,
    micro_batch_size,
    model_on,
    rows,
    warm_up,
    weights_of,
)
from isograd.huggingface import Trainer

HELD_OUT = rows(7, seed=1)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2}
    config = LlamaConfig(
        vocab_size=TOKENS, num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    return LlamaForCausalLM(config)


def ragged_rows():
    """The ranks' batches have different numbers of labels."""
    data = rows(3 * ROWS_PER_STEP)
    for index, row in enumerate(data):
        row["labels"][: index % 5] = -100
    return data


def trainer_of(level, model, folder, arguments=None, kind=Trainer, **options):
    """transformers' own class if `level` is None. The fourth step begins the second epoch."""
    defaults = {
        "use_cpu": True,
        "max_steps": 4,
        "per_device_train_batch_size": micro_batch_size(),
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "learning_rate": ADAM["lr"],
        "adam_epsilon": ADAM["eps"],
        "weight_decay": ADAM["weight_decay"],
        "warmup_steps": 1,
        "max_grad_norm": MAX_NORM,
        "logging_steps": 1,
        "save_steps": 2,
        "disable_tqdm": True,
    }
    arguments = Seq2SeqTrainingArguments(str(folder), **defaults | (arguments or {}))
    options = {"train_dataset": ragged_rows(), "eval_dataset": HELD_OUT} | options
    if level is None:
        stock = transformers.Trainer if kind is Trainer else Seq2SeqTrainer
        return stock(model, arguments, **options)
    return kind(model, arguments, sharding=level, **options)


def logs_of(trainer):
    steps = [each for each in trainer.state.log_history if "grad_norm" in each]
    return [[each[name] for name in ("loss", "grad_norm", "learning_rate")] for each in steps]


def run(level, folder, resume=None, make_model=llama, **arguments):
    model = make_model()
    trainer = trainer_of(level, model, folder, arguments)
    with contextlib.nullcontext() if level is None else expect_level(level, model):
        trainer.train(resume and str(resume))
    if level is not None:
        trainer.accelerator.get_state_dict = None  # No rank may gather the weights to save them.
    trainer.save_model()
    return weights_of(model), logs_of(trainer), trainer.predict(HELD_OUT).predictions


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    result = alone(lambda: run(None, folder))
    assert min(norm for _, norm, _ in result[1]) > MAX_NORM
    return folder, result


@every_level
def test_it_equals_one_process_through_a_resume_on_fewer_ranks(level, stock, tmp_path):
    _, expected = stock

    def on_isograds_backend(_rank):
        isograd.init()
        return run(level, tmp_path / "first", activation_checkpointing=True)

    for result in launch(3, on_isograds_backend):
        assert_close(result, expected)
    checkpoint = tmp_path / "first/checkpoint-2"
    for result in launch(2, lambda _: run(level, tmp_path / "second", checkpoint)):
        assert_close(result, expected)
    assert_close(LlamaForCausalLM.from_pretrained(tmp_path / "second").state_dict(), expected[0])
    assert (tmp_path / "second/training_args.bin").exists()
    assert (tmp_path / "second/checkpoint-4/config.json").exists()


@pytest.mark.parametrize("make_model", [llama, LanguageModel])
def test_the_evaluation_loss_leaves_out_repeated_samples(make_model, tmp_path):
    def losses(level, ranks):
        batch = {"per_device_eval_batch_size": 6 // ranks}
        trainer = trainer_of(level, make_model(), tmp_path, batch)
        # Only Llama is told how many labels the other ranks have.
        data = ragged_rows() if make_model is llama else rows(9)
        return [trainer.evaluate(data[:size])["eval_loss"] for size in (7, 9)]

    expected = alone(lambda: losses(None, 1))
    for result in launch(3, lambda _: losses(3, 3)):
        assert result == pytest.approx(expected, rel=1e-5)


def test_a_checkpoint_moves_between_transformers_own_class_and_any_level(stock, tmp_path):
    folder, expected = stock

    def main(_rank):
        run(3, tmp_path / "sharded")
        return run(3, tmp_path, folder / "checkpoint-2")

    assert_close(launch(2, main)[0], expected)
    assert_close(alone(lambda: run(0, tmp_path, tmp_path / "sharded/checkpoint-2")), expected)


@pytest.mark.parametrize("level", [2, 3])
def test_a_model_on_the_meta_device_resumes_with_the_users_optimizer(level, tmp_path):
    def main(level, device, resume=None):
        model = model_on(device)
        model.head = torch.nn.Embedding(TOKENS, WIDTH, device=device)  # safetensors takes no ties.
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        trainer = trainer_of(
            level,
            model,
            tmp_path / str(level),
            train_dataset=rows(4 * ROWS_PER_STEP),
            optimizers=(optimizer, warm_up(optimizer)),
        )
        assert model.head.weight.device.type == device
        trainer.train(resume)
        return weights_of(model), logs_of(trainer)

    expected = alone(lambda: main(None, "cpu"))
    resume = str(tmp_path / "None/checkpoint-2")
    assert_close(launch(2, lambda _: main(level, "meta", resume))[1], expected)
    saved = safetensors.torch.load_file(tmp_path / f"{level}/checkpoint-4/model.safetensors")
    assert_close(saved, expected[0])


def test_an_adapter_resumes_and_ends_with_the_best_checkpoint(tmp_path):
    def lora():
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(llama(), config)

    # The best checkpoint is not the last, because the number of steps counts against it.
    def main(level, resume=None):
        model = lora()
        arguments = {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "load_best_model_at_end": True,
            "metric_for_best_model": "steps",
            "greater_is_better": False,
        }
        trainer = trainer_of(level, model, tmp_path / str(level), arguments)
        trainer.compute_metrics = lambda _: {"steps": trainer.state.global_step}
        trainer.train(resume)
        assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
        return weights_of(model), logs_of(trainer)

    expected = alone(lambda: main(None))
    assert_close(launch(3, lambda _: main(3))[0], expected)
    assert_close(launch(2, lambda _: main(3, str(tmp_path / "3/checkpoint-2")))[0], expected)
    manifest = (tmp_path / "3/checkpoint-2/isograd/manifest.json").read_text()
    assert "lora_A" in manifest
    assert '"shape":[128,96]' not in manifest
    files = [tmp_path / f"{each}/checkpoint-4/adapter_model.safetensors" for each in (3, None)]
    assert_close(*map(safetensors.torch.load_file, files))


def test_a_model_that_cannot_be_streamed_is_gathered_with_a_warning(tmp_path):
    def main(rank):
        model = llama()
        trainer = trainer_of(3, model, tmp_path)
        trainer.evaluate()
        # save_pretrained refuses a folder that holds an adapter, and transformers does not.
        (tmp_path / "adapter_config.json").touch()
        dist.barrier()
        with pytest.warns(UserWarning, match="Rank 0 gathers the whole model"):
            trainer.save_model()

    launch(2, main)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_close(saved, {k: v for k, v in llama().state_dict().items() if k != "lm_head.weight"})


class GeneratingTrainer(Trainer, Seq2SeqTrainer):
    pass


def test_t5_generates_different_lengths_before_and_after_training(tmp_path):
    def main(level):
        torch.manual_seed(0)
        sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": WIDTH, "num_layers": 2, "num_heads": 2}
        config = T5Config(vocab_size=TOKENS, dropout_rate=0, decoder_start_token_id=0, **sizes)
        model = T5ForConditionalGeneration(config)
        arguments = {"predict_with_generate": True, "max_steps": 2, "save_strategy": "no"}
        data = rows(2 * ROWS_PER_STEP)
        trainer = trainer_of(
            level, model, tmp_path, arguments, GeneratingTrainer, train_dataset=data
        )
        length = 3 + 2 * int(os.environ.get("RANK", "0"))
        before = trainer.predict(HELD_OUT, max_new_tokens=length).predictions[:, :4]
        trainer.train()
        trainer.train()
        after = trainer.predict(HELD_OUT, max_new_tokens=length).predictions[:, :4]
        return before, after, weights_of(model)

    expected = alone(lambda: main(None))
    for result in launch(2, lambda _: main(3)):
        assert_close(result, expected)


def test_bf16_is_close_to_that_of_one_process(tmp_path):
    def main(level):
        model = LanguageModel()
        arguments = {"bf16": True, "save_strategy": "no"}
        trainer = trainer_of(level, model, tmp_path, arguments, train_dataset=rows(48))
        trainer.train()
        assert model.dtype_seen == torch.bfloat16
        return logs_of(trainer)

    actual, expected = launch(2, lambda _: main(3))[0], alone(lambda: main(None))
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0)


def test_what_cannot_work_is_refused_by_name(tmp_path):
    def main(_rank):
        isograd.init()
        names = ["auto_find_batch_size", "enable_jit_checkpoint", "save_on_each_node"]
        for name in [*names, "bf16_full_eval"]:
            with pytest.raises(isograd.UsageError, match=name):
                trainer_of(3, LanguageModel(), tmp_path, {name: True})
        with pytest.raises(isograd.UsageError, match="sharding must be"):
            trainer_of(1.5, LanguageModel(), tmp_path)
        with pytest.raises(isograd.UsageError, match=r"2 ranks, but Accelerate sees 1.*use_cpu"):
            trainer_of(0, LanguageModel(), tmp_path, {"use_cpu": False})
        assert dist.get_backend() == "isograd"

    launch(2, main)


def test_importing_isograd_imports_no_framework():
    code = """
import sys, isograd
assert not {"accelerate", "lightning", "transformers"} & set(sys.modules)
import isograd.huggingface
assert not {"isograd.accelerate", "transformers.trainer"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
