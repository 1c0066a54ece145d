"""A file for each op, named after its function, and what some of them share."""
