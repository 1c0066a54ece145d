"""An interpreter of sm_90 machine code, which counts what a launch executes.

It runs every thread of the grid on real memory, floating point included, so branches that depend on
values go the way they would. NumPy holds a register for many warps at once. It has no clock, caches
or memory ordering, it does not flush denormals, and its special functions are rounded exactly.
An instruction, modifier or operand that it does not know is an error.
"""
