"""Requests -> episodes: the scheduler, the KV cache and the draws."""
