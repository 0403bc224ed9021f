"""Loads, trains and saves the models of Hugging Face's transformers."""

from isograd.huggingface._load import from_pretrained

__all__ = ["from_pretrained"]
