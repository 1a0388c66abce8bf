"""The public `Engine`, for training loops that users write themselves."""
