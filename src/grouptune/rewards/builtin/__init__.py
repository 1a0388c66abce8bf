"""The rewards that a recipe can name without writing code."""
