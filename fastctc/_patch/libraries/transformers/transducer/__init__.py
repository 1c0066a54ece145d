"""The transducers of transformers: Parakeet RNN-T and TDT, and those with the same joiner."""
