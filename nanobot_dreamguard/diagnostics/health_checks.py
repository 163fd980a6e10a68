"""The read-only health checks of a workspace."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from nanobot_dreamguard.causes import Category, Cause, has_category
from nanobot_dreamguard.diagnostics.remediation import (
    HealthIssue,
    HealthStatus,
    RemediationFormatter,
)
from nanobot_dreamguard.diagnostics.usage_database import count_chat_requests
from nanobot_dreamguard.dream.circuit_breaker import are_all_tripped
from nanobot_dreamguard.dream.state_updates import apply_config
from nanobot_dreamguard.event_log import read_events
from nanobot_dreamguard.events import Finished, StoredEvent
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.history.records import HISTORY, get_last_cursor, read_cursor
from nanobot_dreamguard.history.summary import read_timestamps
from nanobot_dreamguard.integration.config import LoadedConfig
from nanobot_dreamguard.memory.notes import (
    RESIDENT_FILES,
    check_memory_sizes,
    decode_text,
    find_non_utf8_file,
)
from nanobot_dreamguard.settings import SECTION
from nanobot_dreamguard.storage.daily_budget import WARNING_SHARE
from nanobot_dreamguard.storage.dead_letter_queue import list_dead_letters
from nanobot_dreamguard.storage.evaluations import read_trust
from nanobot_dreamguard.storage.formats import find_newer_files
from nanobot_dreamguard.storage.job_history import REPORT_AFTER_FAILURES, read_job_records
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state import ModelRole, State
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.times import DAY_SECONDS
from nanobot_dreamguard.tokens import estimate_tokens
lazy from nanobot_dreamguard.storage.transaction import DAMAGED_UNDO_LOG

_MAX_RESIDENT_TOKENS = 8000  # the largest real MEMORY.md had about 3,300
_MIN_STARVED_REQUESTS = 10
_PRUNING_DISPLAY_SECONDS = 7 * DAY_SECONDS


def read_effective_state(store: StateStore, config: LoadedConfig) -> State | None:
    """Return the state as the next run will see it, or None if it is damaged."""
    try:
        state = store.read()
    except ValueError:
        return None
    models = {role: state.get_model(role).name for role in ModelRole}
    config_hash = config.hash_with_prompt(store.paths.workspace)
    return apply_config(state, config_hash, models, partial(read_trust, store.paths))


def find_issues(
    paths: StatePaths, state: State | None, formatter: RemediationFormatter
) -> Iterator[HealthIssue]:
    settings = formatter.settings
    if not settings.enabled:
        yield HealthIssue(
            HealthStatus.UNGUARDED,
            "The guard is off.",
            f"Run {formatter.format_command('enable')}.",
        )
    elif not settings.is_enforcing:
        yield HealthIssue(
            HealthStatus.UNGUARDED, "The guard only observes.", f'Set {SECTION}.mode to "enforce".'
        )
    yield from _check_stored_files(paths, formatter)
    yield from _check_memory_files(paths.workspace)
    yield from _check_history(paths, formatter)
    if state is None:
        yield HealthIssue(
            HealthStatus.ATTENTION, "The guard's state is damaged.", "The next Dream sets it aside."
        )
    elif settings.is_enforcing:
        yield from _check_budget(formatter)
        yield from _check_last_run(paths, state, formatter)
        yield from _check_dream(paths, state, formatter)
    yield from _check_jobs(paths, formatter)


def _check_stored_files(
    paths: StatePaths, formatter: RemediationFormatter
) -> Iterator[HealthIssue]:
    def format_path(path: Path) -> str:
        return str(path) if formatter.shows_names else path.name

    if formatter.settings.is_enforcing and not paths.is_writable():
        reason = (
            f"The state directory {format_path(paths.path)} cannot be written, so Dream is held. "
            "No history is lost."
        )
        yield HealthIssue(HealthStatus.FAILING, reason, "Check its permissions and free space.")
    for path in find_newer_files(paths):
        reason = f"{format_path(path)} has data of a newer version, which this one ignores."
        yield HealthIssue(HealthStatus.ATTENTION, reason, "Upgrade the guard, or remove the file.")


def _check_memory_files(workspace: Path) -> Iterator[HealthIssue]:
    check_memory_sizes(workspace)
    if unreadable := find_non_utf8_file(workspace):
        yield HealthIssue(HealthStatus.FAILING, f"{unreadable[1]}.", "Save it as UTF-8.")
    sizes = {
        name: estimate_tokens(decode_text(read_or_none(workspace / name)))
        for name in RESIDENT_FILES
    }
    total_tokens = sum(sizes.values())
    if total_tokens > _MAX_RESIDENT_TOKENS:
        reason = (
            f"The files that load on every turn are large: about {total_tokens:,} tokens a turn."
        )
        next_step = f"Shorten {max(sizes, key=sizes.__getitem__)}, the largest of them."
        yield HealthIssue(HealthStatus.ATTENTION, reason, next_step)


def _check_history(paths: StatePaths, formatter: RemediationFormatter) -> Iterator[HealthIssue]:
    timestamps = read_timestamps(paths.workspace)
    cursor = read_cursor(paths.workspace)
    if cursor > get_last_cursor(paths.workspace, timestamps):
        reason = f"The cursor ({cursor}) is beyond the last record, which hides new records."
        yield HealthIssue(HealthStatus.FAILING, reason, "The next Dream sets it back.")
    archived_at = (paths.workspace / HISTORY).stat().st_mtime if timestamps else 0
    with suppress(ValueError, OverflowError):
        archived_at = datetime.fromisoformat(timestamps[max(timestamps)]).timestamp()
    request_count, first_request_at = count_chat_requests(paths.data_dir, archived_at)
    if request_count >= _MIN_STARVED_REQUESTS and first_request_at < time.time() - DAY_SECONDS:
        reason = (
            f"Dream is starved: chats have made {request_count:,} requests since "
            f"{formatter.format_time(first_request_at)}, and nothing has been archived for it."
        )
        next_step = "Set agents.defaults.idleCompactAfterMinutes to 15, or end chats with /new."
        yield HealthIssue(HealthStatus.ATTENTION, reason, next_step)


def _check_budget(formatter: RemediationFormatter) -> Iterator[HealthIssue]:
    share = formatter.budget.get_spent_share()
    if share >= 1:
        yield formatter.describe_spent_budget()
    elif share >= WARNING_SHARE:
        yield formatter.describe_low_budget()
    if models := formatter.budget.list_unpriced_models():
        yield formatter.describe_unpriced_models(models)


def _check_last_run(
    paths: StatePaths, state: State, formatter: RemediationFormatter
) -> Iterator[HealthIssue]:
    primary = state.primary
    has_outage = state.failures > 0 and has_category(state.cause, Category.EXTERNAL)
    if has_outage:
        yield formatter.describe_failures(state)
    if primary.cause and not primary.tried_at:  # its circuit was forced half-open
        reason = "The last Dream did not go well, but the next one asks the model again."
        yield HealthIssue(HealthStatus.ATTENTION, reason, formatter.format_dream_step())
    elif are_all_tripped(state):
        yield formatter.describe_open_circuit(state)
    elif state.failures:
        if not has_outage:
            yield formatter.describe_failures(state)
    elif state.has_backlog and state.cause:
        yield formatter.describe_backlog(state, state.cause)
    elif (
        next(read_events(paths.events, Finished), StoredEvent()).get("cause") == Cause.STORAGE_ERROR
    ):
        next_step = f"See {formatter.format_command('events')}."  # the state could not be saved
        yield HealthIssue(HealthStatus.FAILING, "The last run failed.", next_step)
    elif state.rescue.saved_at and primary.cause:
        name = f" ({state.rescue.name})" if formatter.shows_names else ""
        reason = f"The rescue preset{name} is doing the work of Dream's own model."
        next_step = "To go straight to it, name it in agents.defaults.dream.modelOverride."
        yield HealthIssue(HealthStatus.ATTENTION, reason, next_step)


def _check_dream(
    paths: StatePaths, state: State, formatter: RemediationFormatter
) -> Iterator[HealthIssue]:
    if state.damaged_at:
        reason = f"On {formatter.format_time(state.damaged_at)} {DAMAGED_UNDO_LOG}."
        next_step = f"Check the memory files, then run {formatter.format_command('resume')}."
        yield HealthIssue(HealthStatus.FAILING, reason, next_step)
    for role in state.available_roles:
        if window_tokens := state.get_model(role).batch_limits.window_tokens:
            yield formatter.describe_window(window_tokens)
    if dead_letters := list_dead_letters(paths):
        yield formatter.describe_dead_letters(len(dead_letters))
    for pruning in state.prunings:
        if time.time() - pruning.time < _PRUNING_DISPLAY_SECONDS:
            yield formatter.describe_pruning(pruning)


def _check_jobs(paths: StatePaths, formatter: RemediationFormatter) -> Iterator[HealthIssue]:
    for record in read_job_records(paths).values():
        is_reportable = not record.failed or record.in_a_row >= REPORT_AFTER_FAILURES
        if is_reportable and record.is_current(time.time()):
            is_running = record.pid is not None and paths.is_loaded_in(record.pid)
            yield formatter.describe_job(record, is_running=is_running)
