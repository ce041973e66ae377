"""The layer base, and the saved format with its migrations."""
