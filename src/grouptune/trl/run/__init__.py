"""Connects a script's model, optimizer, callbacks and output folder to the training loop."""
