"""CTC: the Triton kernels and their launchers."""
