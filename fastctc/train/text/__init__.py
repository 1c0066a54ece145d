"""The `text` task: a causal language model of transformers. `task.py` puts it together."""
