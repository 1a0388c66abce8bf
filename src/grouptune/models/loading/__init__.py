"""Find and load a model, its tokenizer and its processor."""
