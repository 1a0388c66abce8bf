"""Training methods: what a step's batch is, and its loss. `protocol.py` states the interface."""
