"""The check on first use: a GPU kernel is compared with the reference before it is trusted.

Before a variant of a kernel first starts, its launcher asks `gate.admit`. Unless `passes` has a
record of the variant, that raises `Unchecked`. Whoever called the backend then runs `check.check`
on the primitive that it called, and calls it again. `trials` has each primitive's small problems,
which `miniature` shapes like the real one so that they take the same variants.

Nothing here imports a backend. fastctc/backends/gpu.py hands over the two functions to compare.
"""
