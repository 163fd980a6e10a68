"""A real gateway against a scripted model, for `dreamguard demo`."""
