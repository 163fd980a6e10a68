"""Parses memory files into notes, and validates, compares and reverts writes."""
