"""A Hugging Face model, made to compute on prefix trees."""
