"""The `speech` task: OWSM-CTC on a manifest of clips. `task.py` puts it together."""
