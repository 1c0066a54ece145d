"""ESPnet's losses, gating unit and self-conditioning."""
