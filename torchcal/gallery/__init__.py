"""Enrolled items, and the indexes that find their neighbours."""
