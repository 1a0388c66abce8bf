"""A stock transformers model made ready for the engine: loading, adapters, the head, mixers, images and scorers."""
