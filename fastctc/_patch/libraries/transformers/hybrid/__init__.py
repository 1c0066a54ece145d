"""Hybrid language models, which have short convolutions among their layers."""
