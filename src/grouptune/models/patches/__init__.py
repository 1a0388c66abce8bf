"""Changes how an unmodified model computes, for the length of one pass."""
