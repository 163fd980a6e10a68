"""What the tests and the benchmarks share: a real gateway, and scripted models. Not shipped."""
