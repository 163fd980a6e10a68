"""Loop detection for any agent run. It does not depend on Dream or nanobot, and does no I/O."""
