"""Loads, trains and saves the models of Hugging Face's transformers."""
