"""Where tables are stored. The load logic is written once, above one adapter for each database."""
