"""Serves a model through OpenAI's chat completions protocol, to any client and to the agents of a training run."""
