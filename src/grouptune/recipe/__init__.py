"""Reads a recipe from TOML and overrides, checks it, and ships the starter recipes."""
