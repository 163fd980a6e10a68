"""Parses nanobot's history into records and facts, and splits it into batches."""
