"""Bytes to typed Arrow batches, with no value changed."""
