"""Read-only analysis: health checks, usage, replays and the model evaluation."""
