"""transformers' `Trainer` and its subclasses.

library.py patches one, by giving it the methods in trainer.py. Those pad its weights
(collating.py), plan each step's weighted mean (planning.py), and check that it was taken
(audit.py). evaluation.py does the same for an evaluation, and smoothing.py has its label smoothing.
"""
