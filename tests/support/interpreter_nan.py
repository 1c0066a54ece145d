"""Makes Triton's interpreter treat NaN as a GPU does.

On a GPU, `tl.maximum` and `tl.minimum` return the other operand if one is NaN, unless they are told
to propagate it. The interpreter of Triton 3.7 returns NaN, so a kernel that loses a NaN on a GPU
would pass. The reductions `tl.max` and `tl.min` drop NaN in both.
"""


def install():
    import numpy
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, numpy.fmax)
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, numpy.fmin)
