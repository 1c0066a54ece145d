"""Transducers: the Triton kernels and their launchers."""
