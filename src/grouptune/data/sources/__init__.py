"""Read files, hub data sets and row functions into tables."""
