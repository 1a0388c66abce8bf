"""Turn the rows of a table into training examples."""
