"""The engine: read, shape, stage, commit."""
