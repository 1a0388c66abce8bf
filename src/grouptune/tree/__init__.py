"""Builds prefix trees of tokens, packs them into micro-batches and plans passes over them, all without torch."""
