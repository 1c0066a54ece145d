"""transformers' models and its `Trainer`."""
