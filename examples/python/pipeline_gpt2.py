"""Fine-tunes Hugging Face's GPT-2 in a pipeline of two stages, with its embedding still tied.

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
import transformers
from torch import nn

import isograd


class Embedding(nn.Module):
    def __init__(self, body: transformers.GPT2Model) -> None:
        super().__init__()
        self.wte, self.wpe, self.drop = body.wte, body.wpe, body.drop

    def forward(self, tokens: torch.Tensor) -> Any:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        return self.drop(self.wte(tokens) + self.wpe(positions))


def train(options: argparse.Namespace) -> None:
    world = isograd.init()
    model, tokenizer, passages = finetune.prepare(options)
    if not isinstance(model, transformers.GPT2LMHeadModel):
        raise finetune.InputError(f'"{options.model}" is a {type(model).__name__}, not GPT-2.')
    # This attention is causal by itself, and padding comes last, so the blocks need no mask.
    model.set_attn_implementation("sdpa")
    body = model.transformer
    layers = nn.Sequential(Embedding(body), *body.h, body.ln_f, model.lm_head)
    layers.train(False)

    # The head's weight is the embedding's, so both stages get it, and the sum of its gradients.
    pipeline = isograd.Pipeline(layers, finetune.summed_loss, stages=2, reduction="sum")
    optimizer = isograd.ShardedOptimizer(
        pipeline.parameters(), torch.optim.AdamW, pipeline.data_group, lr=options.lr
    )
    for step in range(1, options.steps + 1):
        inputs, targets = finetune.padded(finetune.batch_of(step, passages, options.batch))
        share = slice(pipeline.replica, None, pipeline.replicas)
        optimizer.zero_grad()
        loss = pipeline.forward_backward(inputs[share].clamp(min=0), targets[share])
        optimizer.step()
        if world.rank() == 0:
            print(f"step {step}  loss {loss:.6f}", flush=True)

    if options.save:
        stages: list[Any] = [None] * world.size()
        dist.gather_object(pipeline.state_dict(), stages if world.rank() == 0 else None)
        if world.rank() == 0:
            layers.load_state_dict({name: v for stage in stages for name, v in stage.items()})
            model.save_pretrained(options.save)
            tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    finetune.main(sys.argv[1:], train, __doc__)
