"""Connects the guard to nanobot. Start with `middleware/loop_guard.py`, then `hook.py`."""
