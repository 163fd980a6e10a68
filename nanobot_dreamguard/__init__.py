"""Stops runaway Dreams, heartbeats and cron jobs in nanobot, and skips no history."""

__version__ = "0.4.0"
