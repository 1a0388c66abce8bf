"""Show a run and its diagnosis in the terminal and as an HTML page. Nothing here imports torch."""
