"""Conversion, validation, precision and chunking, which every other folder uses."""
