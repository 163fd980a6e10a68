"""One policy in each file, all behind the protocol in `base.py`. Start with `loop_guard.py`."""
