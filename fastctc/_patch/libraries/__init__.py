"""The swaps, with one file or folder for each library."""
