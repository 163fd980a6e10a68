"""Identifies a run that is not Dream, and decides which limit applies to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanobot.agent.tools.context import current_request_context

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.event_log import escape_text
from nanobot_dreamguard.integration import dialect
from nanobot_dreamguard.settings import DEFAULT_JOB_MAX_IDLE_TURNS, RunKind
from nanobot_dreamguard.storage.usage_ledger import Account
lazy from nanobot_dreamguard.detection.loop_detector import LoopDetector
lazy from nanobot_dreamguard.integration.guard import Guard
lazy from nanobot_dreamguard.storage.job_history import JobRecord, read_job_records


class Chat(NamedTuple):
    channel: str
    chat_id: str
    metadata: Mapping[str, Any] = frozendict()  # of a message there, which may name a thread

    @property
    def address(self) -> str:
        return f"{self.channel}:{self.chat_id}"


@dataclass
class Job:
    """One run, together with the turns that its subagents' reports start."""

    kind: RunKind
    id: str
    name: str | None  # of the cron job
    chat: Chat | None
    parent: Job | None  # the heartbeat or cron job that started this subagent
    is_watched: bool
    is_stoppable: bool
    detector: LoopDetector
    previous_record: JobRecord | None
    stop_cause: Cause | None = None
    request_count: int = 0
    token_count: int = 0
    spawning_turn_count: int = 0
    subagent_ids: set[str] = field(default_factory=set)  # that have not reported yet

    @property
    def is_unattended(self) -> bool:
        return self.kind in ("heartbeat", "cron") or self.parent is not None

    @property
    def account(self) -> Account:
        return (
            Account(self.parent.kind, self.name, "subagent")
            if self.parent
            else Account(self.kind, self.name)
        )


def resolve_job(guard: Guard, spec: Any, parent: Job | None) -> Job | None:
    """Return None for a run that the guard leaves alone. `parent` is the calling task's job."""
    request = current_request_context()
    metadata = (request and request.metadata) or {}
    chat = Chat(request.channel, request.chat_id, metadata) if request else None
    session_key = spec.session_key or ""
    if spec.initial_messages is not None:  # first, as 0.3.5 gives a subagent its parent's key
        if parent and parent.is_unattended:
            return _create_job(
                guard, "subagent", f"{parent.id}/subagent", parent.name, chat, parent
            )
        return _create_job(guard, "subagent", "subagent", None, chat)
    task_id = metadata.get(dialect.SUBAGENT_TASK_ID, "")
    if job := guard.jobs_by_subagent.pop(task_id, None):
        job.subagent_ids.discard(task_id)
        return job
    if session_key.startswith(dialect.DREAM_SESSION):
        return None
    if session_key == dialect.HEARTBEAT_SESSION:
        return _create_job(guard, "heartbeat", "heartbeat", None, chat)
    for key, prefix in dialect.JOB_TRIGGERS.items():
        if trigger := metadata.get(key):
            name = escape_text(str(trigger.get(f"{prefix}_name") or "")[:80])
            return _create_job(guard, "cron", str(trigger.get(f"{prefix}_id")), name, chat)
    return (
        _create_job(guard, "chat", "chat", None, chat) if "chat" in guard.settings.watch else None
    )


def _create_job(
    guard: Guard,
    kind: RunKind,
    job_id: str,
    name: str | None,
    chat: Chat | None,
    parent: Job | None = None,
) -> Job:
    settings = guard.settings
    previous = read_job_records(guard.paths).get(job_id)
    is_unattended = kind in ("heartbeat", "cron") or parent is not None
    is_watched = kind in settings.watch or bool(parent and parent.is_watched)
    has_backstop = is_unattended and bool(settings.job_max_idle_turns or guard.budget.is_spent())
    max_idle_turns = settings.job_max_idle_turns or DEFAULT_JOB_MAX_IDLE_TURNS
    if parent:
        max_idle_turns = parent.detector.max_idle_turns
    if is_watched:
        max_idle_turns = settings.max_idle_turns
    elif has_backstop and previous and previous.is_stopped_repeatedly:
        max_idle_turns = min(max_idle_turns, settings.max_idle_turns)
    is_stoppable = is_watched or has_backstop
    return Job(
        kind,
        job_id,
        name,
        chat,
        parent,
        is_watched,
        is_stoppable,
        LoopDetector(max_idle_turns),
        previous,
    )
