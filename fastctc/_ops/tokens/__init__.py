"""Cross-entropy over tokens: a file for each op, and what they share."""
