"""Transducers. A joiner and its loss are swapped apart, and meet through the logits in `logits/`.

joiner.py and loss.py have what all libraries share, transformers included.
"""
