"""A model on a device with an optimizer: sample, score, take gradients, step and save."""
