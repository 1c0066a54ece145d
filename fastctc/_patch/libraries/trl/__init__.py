"""TRL's fused head."""
