"""Fine-tunes a Hugging Face language model on a text file, with its weights sharded over the ranks.

    python finetune.py --text FILE
    isograd run -n 4 python finetune.py --text FILE --save FOLDER
    torchrun --nproc-per-node 2 finetune.py --text FILE --lora 8

With `--dtype float32`, any number of ranks prints the same losses, within rounding. It needs
`pip install transformers`, and for `--lora` also `peft`.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812
import transformers
from corpus import PADDING, InputError, Passage, batch_of, cut, hold_out, padded, read_text
from tqdm import tqdm

import isograd

Tokenizer = transformers.PreTrainedTokenizerBase

_PROMPT_TOKENS = 8


def load(name: str) -> tuple[Any, Tokenizer]:
    """The model has no weights yet. Each rank reads its part when the model is wrapped."""
    try:
        model = isograd.huggingface.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f'Cannot load "{name}" as a causal language model: {error}') from error
    # Without a tokenizer's files, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f'"{name}" has no tokenizer. Save one beside the model.')
    return model, tokenizer


def prepare(options: argparse.Namespace) -> tuple[Any, Tokenizer, list[Passage]]:
    text = read_text(options.text)
    model, tokenizer = load(options.model)
    if options.length > (limit := getattr(model.config, "max_position_embeddings", math.inf)):
        raise InputError(f"--length is {options.length}, but the model takes {limit} tokens.")
    passages = cut(text, tokenizer, options.length)
    if options.save:
        try:
            options.save.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f'Cannot save to "{options.save}": {error.strerror}.') from error
    # Dropout's masks would depend on how the batch is split.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    return model.train(), tokenizer, passages


def with_lora(model: Any, rank: int) -> Any:
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def summed_loss(output: Any, targets: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The loss summed over the predicted tokens, and their number."""
    logits = output.logits.flatten(0, 1).float()
    loss = F.cross_entropy(logits, targets.flatten(), ignore_index=PADDING, reduction="sum")
    return loss, int((targets != PADDING).sum())


def loss_of_share(model: torch.nn.Module, batch: list[Passage]) -> tuple[torch.Tensor, int]:
    inputs, targets = padded(batch[dist.get_rank() :: dist.get_world_size()])
    return summed_loss(model(**inputs, use_cache=False), targets)


def mean_over_ranks(loss: torch.Tensor, tokens: int) -> float:
    totals = torch.tensor([loss.item(), tokens], dtype=torch.float64)
    dist.all_reduce(totals)
    return float(totals[0] / totals[1])


def say(line: str) -> None:
    if dist.get_rank() == 0:
        tqdm.write(line)
        sys.stdout.flush()


@torch.no_grad()
def evaluate(model: torch.nn.Module, batch: list[Passage]) -> None:
    say(f"held-out loss {mean_over_ranks(*loss_of_share(model, batch)):.6f}")


def generate(model: Any, tokenizer: Tokenizer, prompt: Passage, length: int) -> None:
    with model.gathered():
        if dist.get_rank() == 0:
            start = torch.tensor([prompt[: min(_PROMPT_TOKENS, length)]])
            tokens = model.module.eval().generate(
                input_ids=start,
                attention_mask=torch.ones_like(start),
                max_new_tokens=length + 1 - start.size(1),
                do_sample=False,
                pad_token_id=tokenizer.eos_token_id,
            )
            say(f"sample {tokenizer.decode(tokens[0])!r}")


def save(model: torch.nn.Module, tokenizer: Tokenizer, folder: Path) -> None:
    isograd.huggingface.save_pretrained(model, folder)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(folder)


def finetune(options: argparse.Namespace) -> None:
    world = isograd.init()
    if options.batch < world.size():
        raise InputError(f"--batch is {options.batch}, too few for {world.size()} ranks.")
    module, tokenizer, passages = prepare(options)
    passages, held_out = hold_out(passages)
    module.activation_checkpointing_enable()
    if options.lora:
        module = with_lora(module, options.lora)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = isograd.ShardedOptimizer(trained, torch.optim.AdamW, lr=options.lr)
    dtype = getattr(torch, options.dtype)
    model = isograd.ShardedDataParallel(module, optimizer, "auto", param_dtype=dtype)

    evaluate(model, batch_of(0, held_out, options.batch))
    for step in tqdm(range(1, options.steps + 1), unit="step", disable=world.rank() != 0):
        optimizer.zero_grad()
        loss, tokens = loss_of_share(model, batch_of(step, passages, options.batch))
        # Ranks hold different numbers of tokens, so the mean of their means would be wrong.
        model.count_samples(tokens)
        torch.autograd.backward(loss)
        isograd.clip_grad_norm(model, 1.0)
        optimizer.step()
        say(f"step {step}  loss {mean_over_ranks(loss, tokens):.6f}")
    evaluate(model, batch_of(0, held_out, options.batch))

    if options.save:
        save(model, tokenizer, options.save)
    generate(model, tokenizer, held_out[0], options.length)


def parser_of(description: str | None, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, required=True, metavar="FILE", help="paragraphs of plain text")
    add("--model", default=model, help="a hub name or folder (%(default)s)")
    add("--steps", type=int, default=20, help="optimizer steps (%(default)s)")
    add("--batch", type=int, default=8, help="passages per step, over all ranks (%(default)s)")
    add("--length", type=int, default=64, help="most tokens per passage (%(default)s)")
    add("--lr", type=float, default=5e-5, help="AdamW's learning rate (%(default)s)")
    add("--save", type=Path, metavar="FOLDER", help="where to write the tuned model")
    return parser


def run(
    train: Callable[[argparse.Namespace], None],
    parser: argparse.ArgumentParser,
    arguments: list[str],
) -> None:
    options = parser.parse_args(arguments)
    for name, value in vars(options).items():
        if isinstance(value, int | float) and not 0 < value < math.inf:
            parser.error(f"--{name} must be positive and finite, but is {value}")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        train(options)
    except (InputError, isograd.Error) as error:
        sys.exit(f"finetune: {error}")


def main(arguments: list[str]) -> None:
    parser = parser_of(__doc__, "HuggingFaceTB/SmolLM2-135M")
    add = parser.add_argument
    dtypes = ["bfloat16", "float32"]
    add("--dtype", choices=dtypes, default=dtypes[0], help="what to compute in (%(default)s)")
    add("--lora", type=int, metavar="RANK", help="train only LoRA adapters of this rank")
    run(finetune, parser, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
