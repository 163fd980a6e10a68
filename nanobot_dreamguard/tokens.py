"""Token counts: as a provider reports them, and as we estimate them."""

from typing import NamedTuple


class TokenCounts(NamedTuple):
    input: int = 0  # includes both cache counts
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output


def estimate_tokens(text: str) -> int:
    """Count one token for four ASCII characters, and one for two Chinese characters."""
    return (len(text) + len(text if text.isascii() else text.encode(errors="replace"))) // 8
