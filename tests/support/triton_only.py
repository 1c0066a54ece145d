"""Which ops have no kernels in CUDA C++, so that their tests need not run on both GPU backends."""

_WORDS = ("rnnt", "transducer", "distillation", "subsampl", "probability_targets", "-probabilities")


def is_only_in_triton(name):
    """The name is that of an op or of a test."""
    return any(word in name for word in _WORDS)
