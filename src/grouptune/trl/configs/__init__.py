"""Defines the trainers' configs, and translates their options into a recipe."""
