"""The tensor whose values are computed on first use, and how it reaches a fused op."""
