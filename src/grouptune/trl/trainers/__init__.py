"""Defines the trainers that scripts make."""
