"""The commands of `dreamguard`."""
