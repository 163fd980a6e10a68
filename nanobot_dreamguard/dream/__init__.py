"""Dream as transactions over batches of history, with retries and a circuit breaker."""
