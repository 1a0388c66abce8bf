"""Evaluates a saved model, and asks it for answers."""
