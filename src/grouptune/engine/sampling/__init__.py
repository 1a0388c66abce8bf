"""Generates answers to prompts: the scheduler, the KV cache and the random draws."""
