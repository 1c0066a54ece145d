"""Makes Triton's interpreter do what a GPU does, where the two differ."""


def install() -> None:
    _drop_nan_in_maxima_and_minima()
    _accept_scalar_masks()
    _round_to_bfloat16()


def _drop_nan_in_maxima_and_minima() -> None:
    """On a GPU, `tl.maximum` and `tl.minimum` return the other operand if one is NaN, unless they
    are told to propagate it. Triton 3.7's interpreter returns NaN, so a kernel that loses a NaN on
    a GPU would pass. The reductions `tl.max` and `tl.min` drop NaN in both."""
    import numpy
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, numpy.fmax)
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, numpy.fmin)


def _accept_scalar_masks() -> None:
    """The interpreter gives a comparison the type of its operands, so it spreads a scalar one over
    a block as numbers. Triton 3.9's then refuses that block as a mask."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_keeping_booleans(
        self: InterpreterBuilder, block_type: object, scalar: TensorHandle
    ) -> TensorHandle:
        if scalar.data.dtype == bool:
            scalar = TensorHandle(scalar.data, int1)
        return splat(self, block_type, scalar)

    InterpreterBuilder.create_splat = splat_keeping_booleans


def _round_to_bfloat16() -> None:
    """A GPU rounds float32 to the nearest bfloat16, where the interpreter truncates it."""
    import numpy
    from triton.language import bfloat16, dtype, float32
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from devtools.machine_code.registers import half_bits

    narrow = InterpreterBuilder.create_fp_trunc

    def rounding(self: InterpreterBuilder, source: TensorHandle, kind: dtype) -> TensorHandle:
        if (source.dtype.scalar, kind.scalar) != (float32, bfloat16):
            return narrow(self, source, kind)
        return TensorHandle(half_bits(source.data, brain=True).astype(numpy.uint16), bfloat16)

    InterpreterBuilder.create_fp_trunc = rounding
