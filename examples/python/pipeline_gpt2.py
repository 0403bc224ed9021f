"""Fine-tunes GPT-2, or another Hugging Face language model, in a pipeline of two stages.

    isograd run -n 2 python pipeline_gpt2.py --text FILE
    isograd run -n 4 python pipeline_gpt2.py --text FILE    # two replicas

It prints the losses of `finetune.py --dtype float32` on the same model, within rounding.
"""

import argparse
import sys

import finetune
import torch
from corpus import batch_of, hold_out, padded
from training import summed_loss

import isograd


def train(options: argparse.Namespace) -> None:
    isograd.init()
    model, tokenizer, passages = finetune.prepare(options)
    passages, _ = hold_out(passages)
    pipeline = isograd.Pipeline(model, summed_loss, stages=2, reduction="sum")
    optimizer = isograd.ShardedOptimizer(
        pipeline.parameters(), torch.optim.AdamW, pipeline.data_group, lr=options.lr
    )
    for step in range(1, options.steps + 1):
        share = batch_of(step, passages, options.batch)[pipeline.replica :: pipeline.replicas]
        optimizer.zero_grad()
        loss = pipeline.forward_backward(*padded(share))
        isograd.clip_grad_norm(pipeline, 1.0)
        optimizer.step()
        finetune.say(f"step {step}  loss {loss:.6f}")

    if options.save:
        finetune.save(pipeline, tokenizer, options.save)


if __name__ == "__main__":
    finetune.run(train, finetune.parser_of(__doc__, "distilbert/distilgpt2"), sys.argv[1:])
