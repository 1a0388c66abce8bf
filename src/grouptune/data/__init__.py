"""Read files and data sets as rows, turn each row into one kind of example, and tokenize it."""
