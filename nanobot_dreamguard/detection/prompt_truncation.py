"""Suspects from reported token counts that a server has cut a prompt to its own window."""

from typing import NamedTuple

_MIN_WINDOW_TOKENS = 2000


class PromptSize(NamedTuple):
    characters: int
    estimated_tokens: int
    reported_tokens: int


def find_suspected_window(
    size: PromptSize, previous: PromptSize | None, task_chars: int
) -> int | None:
    """`task_chars` is the length of the first user message."""
    if size.reported_tokens < _MIN_WINDOW_TOKENS:
        return None
    if previous and (window := _find_window_of_dropped_task(size, previous, task_chars)):
        return window
    if not _is_undercounted(size, previous):
        return None
    is_halved = size.reported_tokens % 1024 == 2  # Ollama's last resort: half its window, plus two
    return 2 * (size.reported_tokens - 2) if is_halved else size.reported_tokens


def _find_window_of_dropped_task(
    size: PromptSize, previous: PromptSize, task_chars: int
) -> int | None:
    """Ollama first drops the oldest messages, so the count falls short as it crosses a window."""
    tokens_per_char = min(previous.reported_tokens / previous.characters, 0.25)
    growth = (size.characters - previous.characters) * tokens_per_char
    expected_tokens = previous.reported_tokens + growth
    window = 1 << (size.reported_tokens - 1).bit_length()
    shortfall = expected_tokens - size.reported_tokens
    task_tokens = task_chars * tokens_per_char
    exceeds_noise = shortfall >= max(0.7 * task_tokens, 0.15 * growth)
    has_crossed = previous.reported_tokens <= window < expected_tokens
    uncached_tokens = size.estimated_tokens - previous.estimated_tokens
    fits_better_than_cache = abs(shortfall - task_tokens) < abs(
        size.reported_tokens - uncached_tokens
    )
    return window if has_crossed and exceeds_noise and fits_better_than_cache else None


def _is_undercounted(size: PromptSize, previous: PromptSize | None) -> bool:
    _, estimated, reported = size
    is_round = (reported + 4) % 1024 <= 6
    if estimated < reported:
        return False
    if previous and is_round and previous.reported_tokens == reported:
        if estimated > previous.estimated_tokens:
            return True
    if estimated < 1.2 * reported:  # the estimate is rough
        return False
    if previous is None:
        return is_round or estimated > 3 * reported
    growth = estimated - previous.estimated_tokens
    is_flat = growth > 500 and abs(reported - previous.reported_tokens) < growth / 4
    counts_only_uncached = abs(reported - growth) < 0.3 * growth
    return reported % 1024 == 2 or ((is_round or is_flat) and not counts_only_uncached)
