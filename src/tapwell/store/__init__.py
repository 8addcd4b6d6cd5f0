"""Tapwell's own records, kept apart from the data."""
