"""What we need from torch, and its private names. Nothing here imports the rest of fastctc."""
