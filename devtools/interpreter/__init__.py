"""Changes to Triton's interpreter, which runs the kernels where there is no GPU."""
