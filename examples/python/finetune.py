"""Fine-tunes a Hugging Face language model on a text file.

    python finetune.py --text FILE
    isograd run -n 2 python finetune.py --text FILE
    torchrun --nproc-per-node 2 finetune.py --text FILE

All three print the same losses, within rounding. It needs `pip install transformers`.
"""

import argparse
import json
import math
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812
import transformers
from torch.nn.utils.rnn import pad_sequence

import isograd

Passage = list[int]

_PADDING = -100


class InputError(Exception):
    """A mistake on the command line or in a file, shown without a traceback."""


def read_text(file: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with "\\n" for every line ending."""

    def refuse(reason: str | None) -> InputError:
        return InputError(f'Cannot train on "{file}": {reason}.')

    try:
        if file.exists() and not file.is_file():
            raise refuse("every rank reads it, so it must be a regular file, not a folder or pipe")
        data = file.read_bytes()
    except OSError as error:
        raise refuse(error.strerror) from error
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise refuse(f"{error}. Save it as UTF-8") from error
    if "\0" in text:
        raise refuse("it has zero bytes, like a binary file or UTF-16. Save it as UTF-8")
    if not text.strip():
        raise refuse("it has no text")
    return re.sub(r"\r\n?", "\n", text)


def load(name: str) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f'Cannot load "{name}" as a causal language model: {error}') from error
    # Without a tokenizer's files, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f'"{name}" has no tokenizer. Save one beside the model.')
    return model, tokenizer


def cut(text: str, tokenizer: transformers.PreTrainedTokenizerBase, length: int) -> list[Passage]:
    """Cuts each paragraph into passages that give the model 1 to `length` tokens to predict."""
    paragraphs = re.split(r"\n\s*\n", text.strip())
    passages = [
        tokens[start : start + length + 1]
        for tokens in tokenizer(paragraphs, verbose=False)["input_ids"]
        for start in range(0, len(tokens) - 1, length)
    ]
    if not passages:
        raise InputError("The text is too short: none of its paragraphs has two tokens.")
    return passages


def batch_of(step: int, passages: list[Passage], size: int) -> list[Passage]:
    """The batch of all ranks together. It does not depend on their number."""
    return random.Random(step).choices(passages, k=size)


def padded(passages: list[Passage]) -> tuple[torch.Tensor, torch.Tensor]:
    """The inputs and the targets."""
    tokens = pad_sequence([torch.tensor(p) for p in passages], True, _PADDING)
    return tokens[:, :-1], tokens[:, 1:]


def summed_loss(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The loss summed over the predicted tokens, and their number."""
    loss = F.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=_PADDING, reduction="sum"
    )
    return loss, int((targets != _PADDING).sum())


def prepare(
    options: argparse.Namespace,
) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase, list[Passage]]:
    text = read_text(options.text)
    module, tokenizer = load(options.model)
    if options.length > (limit := getattr(module.config, "max_position_embeddings", math.inf)):
        raise InputError(f"--length is {options.length}, but the model takes {limit} tokens.")
    passages = cut(text, tokenizer, options.length)
    if options.save:
        try:
            options.save.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f'Cannot save to "{options.save}": {error.strerror}.') from error
    return module, tokenizer, passages


def finetune(options: argparse.Namespace) -> None:
    world = isograd.init()
    if options.batch < world.size():
        raise InputError(f"--batch is {options.batch}, too few for {world.size()} ranks.")
    module, tokenizer, passages = prepare(options)
    # Turns dropout off. Its masks would depend on how the batch is split.
    module.train(False)
    model = isograd.DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)

    for step in range(1, options.steps + 1):
        share = batch_of(step, passages, options.batch)[world.rank() :: world.size()]
        optimizer.zero_grad()
        inputs, targets = padded(share)
        output = model(inputs.clamp(min=0), attention_mask=inputs != _PADDING, use_cache=False)
        loss, tokens = summed_loss(output.logits, targets)
        # Ranks hold different numbers of tokens, so the mean of their means would be wrong.
        model.count_samples(tokens)
        torch.autograd.backward(loss)
        optimizer.step()

        totals = torch.tensor([loss.item(), tokens], dtype=torch.float64)
        dist.all_reduce(totals)
        if world.rank() == 0:
            mean = totals[0] / totals[1]
            print(f"step {step}  loss {mean:.6f}  tokens {totals[1]:.0f}", flush=True)

    if options.save and world.rank() == 0:
        module.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


def main(
    arguments: list[str],
    train: Callable[[argparse.Namespace], None] = finetune,
    description: str | None = __doc__,
) -> None:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, required=True, metavar="FILE", help="paragraphs of plain text")
    add("--model", default="distilbert/distilgpt2", help="a hub name or folder (%(default)s)")
    add("--steps", type=int, default=20, help="optimizer steps (%(default)s)")
    add("--batch", type=int, default=8, help="passages per step, over all ranks (%(default)s)")
    add("--length", type=int, default=64, help="most tokens per passage (%(default)s)")
    add("--lr", type=float, default=5e-5, help="AdamW's learning rate (%(default)s)")
    add("--save", type=Path, metavar="FOLDER", help="where to write the tuned model")
    options = parser.parse_args(arguments)
    for name in ("steps", "batch", "length", "lr"):
        if not 0 < (value := getattr(options, name)) < math.inf:
            parser.error(f"--{name} must be positive and finite, but is {value}")

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        train(options)
    except (InputError, isograd.Error) as error:
        sys.exit(f"finetune: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
