"""Transducers: RNN-T, and TDT, whose arcs also have durations."""
