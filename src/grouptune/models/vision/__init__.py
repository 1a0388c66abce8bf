"""Feeds images to vision-language models."""
