"""Reads a script's options from its command line or from a YAML file."""
