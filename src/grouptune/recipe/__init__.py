"""Validated settings, from TOML and overrides."""
