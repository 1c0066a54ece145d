"""Cross-entropy over tokens: the Triton kernels and their launchers."""
