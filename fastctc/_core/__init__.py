"""The description of an op, and what follows from it. op.py is the place to start."""
