"""Load and augment the pictures of a row, and read their boxes."""
