"""Hugging Face models: their configs, weight files and tokenizers."""
