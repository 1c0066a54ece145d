"""Forced alignment: a file for each op, and what they share."""
