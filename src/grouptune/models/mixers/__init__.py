"""How each kind of layer reads a token's ancestors on the prefix tree."""
