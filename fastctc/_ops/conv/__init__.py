"""Depthwise convolutions: a file for each op, and what they share."""
