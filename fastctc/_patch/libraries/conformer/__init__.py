"""The convolution module of a Conformer, in each library that has one."""
