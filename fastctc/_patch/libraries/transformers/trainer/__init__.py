"""transformers' `Trainer` and its subclasses."""
