"""Files or hub sets -> rows -> token ids."""
