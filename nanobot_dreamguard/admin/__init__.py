"""Operator actions that change state, chat commands, and migrations of stored data."""
