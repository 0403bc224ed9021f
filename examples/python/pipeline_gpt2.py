"""Fine-tunes GPT-2, or another Hugging Face language model, in a pipeline of two stages.

    isograd run -n 2 python pipeline_gpt2.py --text FILE
    isograd run -n 4 python pipeline_gpt2.py --text FILE    # two replicas

It prints the losses of finetune.py, within rounding.
"""

import argparse
import sys
from typing import Any

import finetune
import torch
import torch.distributed as dist

import isograd


def loss_fn(output: Any, targets: torch.Tensor) -> tuple[torch.Tensor, int]:
    return finetune.summed_loss(output.logits, targets)


def train(options: argparse.Namespace) -> None:
    world = isograd.init()
    model, tokenizer, passages = finetune.prepare(options)
    # Without dropout, whose masks would depend on how the batch is split.
    pipeline = isograd.Pipeline(model, loss_fn, stages=2, reduction="sum").eval()
    optimizer = isograd.ShardedOptimizer(
        pipeline.parameters(), torch.optim.AdamW, pipeline.data_group, lr=options.lr
    )
    for step in range(1, options.steps + 1):
        tokens, targets = finetune.padded(finetune.batch_of(step, passages, options.batch))
        share = slice(pipeline.replica, None, pipeline.replicas)
        inputs = {"input_ids": tokens[share].clamp(min=0), "attention_mask": tokens[share] >= 0}
        optimizer.zero_grad()
        loss = pipeline.forward_backward(inputs, targets[share])
        optimizer.step()
        if world.rank() == 0:
            print(f"step {step}  loss {loss:.6f}", flush=True)

    if options.save:
        stages: list[Any] = [None] * world.size()
        dist.gather_object(pipeline.state_dict(), stages if world.rank() == 0 else None)
        if world.rank() == 0:
            state = {name: value for stage in reversed(stages) for name, value in stage.items()}
            model.save_pretrained(options.save, state_dict=state)
            tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    finetune.main(sys.argv[1:], train, __doc__)
