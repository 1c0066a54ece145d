"""What can be counted of the GPU backends without a GPU: `python -m benchmarks counts`.

The ops run on the simulated GPU, with Triton's and nvcc's real code for sm_90, in bfloat16, with
labels on the device and lengths on the host. No count is a speed.
"""
