"""The files in the state directory, and the commit and rollback of an attempt."""
