"""One-off migrations of data that earlier releases stored."""
