"""A trained model in the forms that others load: a transformers folder, GGUF, a Modelfile, a repository."""
