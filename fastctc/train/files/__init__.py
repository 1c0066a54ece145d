"""Reads plain text, JSON and tables as records, whose errors name the file and the line."""
