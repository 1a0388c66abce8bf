"""Makes the layers that mix tokens, such as attention, read each token's ancestors in the prefix tree."""
