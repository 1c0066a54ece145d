"""Depthwise convolutions: the Triton kernels and their launchers."""
