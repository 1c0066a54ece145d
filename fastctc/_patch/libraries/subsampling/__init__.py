"""The convolutions with which a FastConformer shortens its input."""
