"""Types, errors and settings that several packages share. Nothing here imports torch."""
