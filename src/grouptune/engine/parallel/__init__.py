"""Runs the engine in several processes, each with the whole model or with a shard of it."""
