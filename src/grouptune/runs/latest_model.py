"""Forwards to runs/checkpoints.py until its last callers have moved there."""

from grouptune.runs.checkpoints import newest_model as newest_model
