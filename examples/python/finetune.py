"""Fine-tunes a Hugging Face language model on a text file, with its weights sharded over the ranks.

    python finetune.py --text FILE
    isograd run -n 4 python finetune.py --text FILE --save FOLDER
    torchrun --nproc-per-node 2 finetune.py --text FILE --lora 8
    isograd run -n 6 python finetune.py --text FILE --tensor 3 --stages 2 --shard 1

With `--dtype float32`, any number of ranks in any layout prints the same losses, within rounding.
`--tensor` needs a model with a `tp_plan`, and must divide its numbers of heads. The program needs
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
import transformers
from corpus import InputError, Passage, batch_of, cut, hold_out, read_text
from tqdm import tqdm
from training import Trainer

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


def say(line: str) -> None:
    if dist.get_rank() == 0:
        tqdm.write(line)
        sys.stdout.flush()


def generate(trainer: Trainer, tokenizer: Tokenizer, prompt: Passage, length: int) -> None:
    with trainer.whole_module() as module:
        # The ranks among which the layers are split generate together.
        if trainer.replica == 0:
            start = torch.tensor([prompt[: min(_PROMPT_TOKENS, length)]])
            tokens = module.eval().generate(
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


def check_layout(options: argparse.Namespace, ranks: int) -> None:
    replicas, left_over = divmod(ranks, options.tensor * options.stages)
    if left_over:
        raise InputError(
            f"--tensor {options.tensor} times --stages {options.stages} must divide the number of "
            f"ranks, which is {ranks}."
        )
    if options.batch < replicas:
        raise InputError(f"--batch is {options.batch}, too few for {replicas} ranks to share.")
    if options.lora and options.tensor > 1:
        raise InputError("--tensor cannot split layers that have --lora's adapters.")


def finetune(options: argparse.Namespace) -> None:
    world = isograd.init()
    check_layout(options, world.size())
    module, tokenizer, passages = prepare(options)
    passages, held_out = hold_out(passages)
    module.activation_checkpointing_enable()
    if options.lora:
        module = with_lora(module, options.lora)
    trainer = Trainer(module, options)

    say(f"held-out loss {trainer.evaluate(batch_of(0, held_out, options.batch)):.6f}")
    for step in tqdm(range(1, options.steps + 1), unit="step", disable=world.rank() != 0):
        say(f"step {step}  loss {trainer.step(batch_of(step, passages, options.batch)):.6f}")
    say(f"held-out loss {trainer.evaluate(batch_of(0, held_out, options.batch)):.6f}")

    if options.save:
        save(trainer.model, tokenizer, options.save)
    if options.stages == 1:  # A pipeline cannot generate.
        generate(trainer, tokenizer, held_out[0], options.length)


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
        if name != "shard" and isinstance(value, int | float) and not 0 < value < math.inf:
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
    add("--tensor", type=int, default=1, metavar="N", help="split each layer among N ranks")
    add("--stages", type=int, default=1, metavar="N", help="run a pipeline of N stages")
    add(
        "--shard",
        type=int,
        choices=range(4),
        default=3,
        help="shard nothing (0), the optimizer's state (1), the gradients too (2), or the weights "
        "too (%(default)s, the default)",
    )
    run(finetune, parser, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
