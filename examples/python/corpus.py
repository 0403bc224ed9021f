"""Turns a text file into batches of tokens for finetune.py and pipeline_gpt2.py."""

import json
import random
import re
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

Passage = list[int]

PADDING = -100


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


def hold_out(passages: list[Passage]) -> tuple[list[Passage], list[Passage]]:
    """The passages to train on, and the last twentieth to evaluate on."""
    if len(passages) < 2:
        raise InputError("The text is too short: it gives one passage, and none to evaluate on.")
    held = max(1, len(passages) // 20)
    return passages[:-held], passages[-held:]


def batch_of(step: int, passages: list[Passage], size: int) -> list[Passage]:
    """The batch of all ranks together. It does not depend on their number."""
    return random.Random(step).choices(passages, k=size)


def padded(passages: list[Passage]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """The model's inputs, and the targets."""
    tokens = pad_sequence([torch.tensor(p) for p in passages], True, PADDING)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    return {"input_ids": inputs.clamp(min=0), "attention_mask": inputs != PADDING}, targets
