"""The processes of a run, and how the model and the batches are divided among them."""
