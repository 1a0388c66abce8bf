"""Compares a finished model with baselines that ignore the input, to tell whether it uses its input at all."""
