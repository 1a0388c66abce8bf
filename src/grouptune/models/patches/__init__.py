"""Replacement forwards that are installed on the stock model for one pass."""
