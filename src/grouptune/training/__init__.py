"""The one training loop, and the two methods that feed it."""
