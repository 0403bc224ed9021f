"""Tiny transformers models of several families, with random weights, and batches for them."""

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
)

VOCABULARY = 300

transformers.logging.disable_progress_bar()

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 160}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 160, "num_heads": 4}
_BART = {"vocab_size": VOCABULARY, "d_model": 32, "max_position_embeddings": 32}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 160}

FAMILIES = {
    "llama": (AutoModelForCausalLM, _DECODER | {"tie_word_embeddings": True}),
    "qwen3": (AutoModelForCausalLM, _DECODER),
    "gemma2": (AutoModelForCausalLM, _DECODER | {"sliding_window": 4}),
    "gpt2": (
        AutoModelForCausalLM,
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
        | {"bos_token_id": 1, "eos_token_id": 2},
    ),
    "gpt_neox": (AutoModelForCausalLM, _SIZES),
    "bert": (AutoModelForMaskedLM, _SIZES),
    "t5": (AutoModelForSeq2SeqLM, _T5 | {"num_layers": 2, "decoder_start_token_id": 0}),
    "bart": (AutoModelForSeq2SeqLM, _BART),
}


def save_tiny(family, folder, *, seed=0, dtype=torch.float32, **options):
    """Writes a model in which no tensor has its initial value, and returns its auto class."""
    model_class, settings = FAMILIES[family]
    torch.manual_seed(seed)
    model = model_class.from_config(transformers.AutoConfig.for_model(family, **settings))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.05)
    model.to(dtype).save_pretrained(folder, **options)
    return model_class


def loss_of(model, seed):
    tokens = torch.randint(3, VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(seed))
    return model(input_ids=tokens, labels=tokens).loss
