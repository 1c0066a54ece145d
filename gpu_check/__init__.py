"""Everything that needs a GPU, in stages. Run `python -m gpu_check` in a clone."""
