"""Holds the Triton kernels. The modules beside this folder choose their tiles and launch them."""
