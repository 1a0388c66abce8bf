"""The prefix tree, its packing into micro-batches and its plans. All of it is integers, and none needs torch."""
