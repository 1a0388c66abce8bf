"""LoRA adapters and the base models that they belong to."""
