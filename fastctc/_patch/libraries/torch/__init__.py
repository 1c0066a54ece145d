"""torch's own modules, in any model."""
