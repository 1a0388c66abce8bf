"""Loads, adapts, patches and saves Hugging Face models, without any model code of its own."""
