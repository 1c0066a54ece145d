"""What a run leaves on the disk: its settings, logs, checkpoints and result."""
