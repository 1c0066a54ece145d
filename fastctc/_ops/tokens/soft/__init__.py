"""Losses whose target is a whole distribution: a teacher's softmax, or given probabilities.

rows.py has what they do to some rows of logits. on_logits.py and head.py are the passes that
distillation and cross-entropy share, on given logits and on an output layer's chunks.
"""
