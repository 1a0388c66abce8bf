"""Computes the log-probs of episodes, and the gradient of a loss on them."""
