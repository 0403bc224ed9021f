"""finetune.py and pipeline_gpt2.py, on a tiny model that needs no download."""

import contextlib
import io
import os
import re
import subprocess
import sys

import corpus
import finetune
import peft
import pipeline_gpt2
import pytest
import tokenizers
import torch
import transformers

from ranks import free_port, run_ranks

STEPS, BATCH, LENGTH, RATE = 6, 7, 24, 1e-2
# Paragraphs of very different lengths give the ranks different numbers of tokens.
TEXT = "\n\n".join(f"Café {n}:\n" + "to be, or not " * (n % 4) for n in range(20))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a byte-level GPT-2, with dropout, and text.txt."""
    folder = tmp_path_factory.mktemp("model")
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(symbols),
        n_positions=32,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=len(symbols) - 1,
        eos_token_id=len(symbols) - 1,
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def llama(folder, tmp_path_factory):
    """Holds a model that, unlike GPT-2, has a plan for tensor parallelism."""
    llama = tmp_path_factory.mktemp("llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(llama)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=21,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(llama)
    return llama


@pytest.fixture(scope="module", autouse=True)
def safe_to_fork():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENIZERS_PARALLELISM", "false")
        yield


def arguments(folder, *more):
    options = {"model": folder, "text": folder / "text.txt", "lr": RATE}
    options |= {"steps": STEPS, "batch": BATCH, "length": LENGTH}
    return [*(f"--{name}={value}" for name, value in options.items()), *more]


def loss_of(model, batch):
    """The mean over all tokens, as transformers itself computes it."""
    labels = torch.tensor([p + [-100] * (LENGTH + 1 - len(p)) for p in batch])
    return model(labels.clamp(min=0), labels=labels).loss


@pytest.fixture(scope="module")
def batches(folder):
    """Those of the steps, and one more."""
    passages = corpus.cut(TEXT, transformers.AutoTokenizer.from_pretrained(folder), LENGTH)
    passages, _ = corpus.hold_out(passages)
    return [corpus.batch_of(step, passages, BATCH) for step in range(1, STEPS + 2)]


def plain_losses(model, batches):
    """From a loop without isograd."""
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.05
    return losses


@pytest.mark.parametrize(
    ("launcher", "script", "options"),
    [
        ("{python}", finetune, ["--dtype=float32"]),
        ("isograd run -n 3 {python}", finetune, []),
        (
            "{python} -m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 "
            "--master-port={port}",
            finetune,
            ["--dtype=float32", "--lora=4"],
        ),
        ("isograd run -n 4 {python}", pipeline_gpt2, []),
    ],
    ids=["alone", "isograd-run-bfloat16", "torchrun-lora", "pipeline"],
)
def test_losses_follow_a_single_process(launcher, script, options, folder, batches, tmp_path):
    command = [word.format(python=sys.executable, port=free_port()) for word in launcher.split()]
    done = subprocess.run(
        [*command, script.__file__, *arguments(folder, f"--save={tmp_path}", *options)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"step \d+  loss (\S+)", done.stdout)]
    load = transformers.GPT2LMHeadModel.from_pretrained
    stock = load(folder)
    if "--lora=4" in options:
        stock = finetune.with_lora(stock, 4).eval()
        tuned = peft.PeftModel.from_pretrained(load(folder), tmp_path)
    else:
        tuned = load(tmp_path)
    losses.append(loss_of(tuned, batches[-1]).item())
    in_bfloat16 = script is finetune and not options
    assert losses == pytest.approx(plain_losses(stock, batches), abs=0.02 if in_bfloat16 else 2e-5)
    if script is finetune:
        before, after = map(float, re.findall(r"held-out loss (\S+)", done.stdout))
        assert after < before
        # The prompt is the held-out passage, which is the text's last word.
        assert re.search(r"sample ['\"]not.", done.stdout)
        assert f"{STEPS}/{STEPS}" in done.stderr


@pytest.mark.parametrize(
    ("ranks", "layout", "dtype"),
    [
        (4, "--tensor=2", "float32"),
        (2, "--tensor=2 --shard=0", "bfloat16"),
        (2, "--shard=2", "float32"),
        (4, "--tensor=2 --stages=2 --shard=1", "float32"),
        (4, "--stages=2", "bfloat16"),
    ],
)
def test_each_layout_follows_a_single_process(
    ranks, layout, dtype, folder, llama, batches, tmp_path
):
    options = [f"--model={llama}", f"--save={tmp_path}", f"--dtype={dtype}", *layout.split()]

    def rank_main(_rank):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            finetune.main(arguments(folder, *options))
        return output.getvalue()

    output = run_ranks(ranks, rank_main, backend=None)[0]
    load = transformers.LlamaForCausalLM.from_pretrained
    losses = [float(loss) for loss in re.findall(r"step \d+  loss (\S+)", output)]
    losses.append(loss_of(load(tmp_path), batches[-1]).item())
    expected = plain_losses(load(llama), batches)
    assert losses == pytest.approx(expected, abs=0.02 if dtype == "bfloat16" else 2e-5)
    assert (losses == pytest.approx(expected, abs=2e-5)) == (dtype == "float32")
    before, after = map(float, re.findall(r"held-out loss (\S+)", output))
    assert after < before
    assert ("sample" in output) == ("--stages" not in layout)


def test_passages_predict_every_token_of_a_paragraph_once(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    passages = corpus.cut("\nabcdefgh\n \n\nx\n\ny\nz\n", tokenizer, 3)
    assert tokenizer.batch_decode(passages) == ["abcd", "defg", "gh", "y\nz"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "byte-order-mark"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_way_a_text_was_saved_makes_no_difference(tmp_path, encoding, mark, newline):
    (tmp_path / "text").write_text(mark + TEXT, encoding=encoding, newline=newline)
    assert corpus.read_text(tmp_path / "text") == TEXT


def complaints(words, ranks=1):
    def rank_main(_rank):
        with pytest.raises(SystemExit) as stop:
            finetune.main(words)
        return stop.value.code

    return run_ranks(ranks, rank_main, backend=None)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b" \n", "it has no text"),
        (b"ab", "none to evaluate on"),
        (b"a", "none of its paragraphs has two tokens"),
        ("Café au lait".encode("latin-1"), "byte 0xe9 in position 3"),
        ("text".encode("utf-16")[:-1], "truncated data. Save it as UTF-8"),
        (b"\x7fELF\2\1\1\0", "it has zero bytes"),
    ],
)
def test_a_bad_text_is_refused(folder, tmp_path, contents, message):
    (tmp_path / "text").write_bytes(contents)
    assert message in complaints(arguments(folder, f"--text={tmp_path}/text"))[0]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--text={empty}/absent", "No such file"),
        ("--text={empty}", "must be a regular file"),
        ("--model={empty}", "Cannot load"),
        ("--length=33", "the model takes 32 tokens"),
        ("--batch=1", "too few for 2 ranks"),
        ("--stages=3", "must divide the number of ranks, which is 2"),
        ("--tensor=2", "plan"),
        ("--tensor=2 --lora=4", "--tensor cannot split"),
        ("--save={folder}/text.txt", "Cannot save to"),
    ],
)
def test_a_bad_option_is_refused_on_every_rank(folder, tmp_path, option, message):
    words = arguments(
        folder, *(each.format(empty=tmp_path, folder=folder) for each in option.split())
    )
    assert [message in complaint for complaint in complaints(words, 2)] == [True, True]


def test_a_model_without_a_tokenizer_is_refused(folder, tmp_path):
    transformers.GPT2LMHeadModel.from_pretrained(folder).save_pretrained(tmp_path)
    with pytest.raises(corpus.InputError, match="has no tokenizer"):
        finetune.load(str(tmp_path))


@pytest.mark.parametrize("option", ["--steps=0", "--length=-1", "--lr=nan", "--lora=0"])
def test_numbers_must_be_positive(folder, capsys, option):
    with pytest.raises(SystemExit):
        finetune.main(arguments(folder, option))
    assert "must be positive" in capsys.readouterr().err
