"""Tries a recipe without training it, for `grouptune check`."""
