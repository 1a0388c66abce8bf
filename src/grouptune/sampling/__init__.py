"""Sample answers in the training process, from the weights being trained."""
