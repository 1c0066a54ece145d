"""What several families of Triton kernels share."""
