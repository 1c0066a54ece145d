"""Forced alignment: the Triton kernels and their launchers."""
