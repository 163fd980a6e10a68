"""The heartbeat, cron jobs and subagents whose runs have looped, been stopped or failed."""

from copy import replace
from typing import Literal

from pydantic import BaseModel

from nanobot_dreamguard.causes import Cause, ProviderFailure
from nanobot_dreamguard.files import load_model, save_model
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.times import DAY_SECONDS

_MAX_JOBS = 100
_STRICT_AFTER_STOPS = 2
REPORT_AFTER_FAILURES = 3  # in a row


class JobRecord(BaseModel, frozen=True, defer_build=True):
    """The last run of a job that did not go well."""

    kind: str
    name: str | None
    cause: Cause
    stopped: bool
    requests: int
    tokens: int
    time: float
    in_a_row: int = 1  # 0 once a later run has finished
    interval: float = 0  # seconds since its previous such run
    chat: str | None = None  # the address of its own chat
    pid: int | None = None  # of the process, while the run is still looping
    failed: bool = False  # it ended in an error, and not in a loop
    provider_failure: ProviderFailure | None = None

    @property
    def is_stopped_repeatedly(self) -> bool:
        return self.stopped and self.in_a_row >= _STRICT_AFTER_STOPS

    def is_current(self, now: float) -> bool:
        """A job that has missed two runs, and a day, has probably been removed."""
        return 0 <= now - self.time < max(DAY_SECONDS, 2 * self.interval)


class _JobHistory(BaseModel, defer_build=True):
    v: Literal[1] = 1
    jobs: dict[str, JobRecord] = {}


def read_job_records(paths: StatePaths) -> dict[str, JobRecord]:
    history = load_model(paths.jobs, _JobHistory) if paths.jobs.exists() else None
    return history.jobs if history else {}


def record_job_problem(
    paths: StatePaths, job_id: str, record: JobRecord, previous: JobRecord | None
) -> JobRecord:
    """Store the loop in `record` as following `previous`, and return it with its streak."""
    if previous:
        streak = previous.in_a_row + 1 if previous.stopped == record.stopped else 1
        record = replace(record, in_a_row=streak, interval=record.time - previous.time)
    _save_record(paths, job_id, record)
    return record


def record_job_failure(paths: StatePaths, job_id: str, record: JobRecord) -> JobRecord:
    """Failures have a streak of their own, so that an outage does not lift the strict limit."""
    key = f"{job_id}/failures"
    return record_job_problem(paths, key, record, read_job_records(paths).get(key))


def record_job_success(paths: StatePaths, job_id: str) -> None:
    records = read_job_records(paths)
    for key in (job_id, f"{job_id}/failures"):
        if key in records and records[key].in_a_row:
            _save_record(paths, key, replace(records[key], in_a_row=0, interval=0))


def _save_record(paths: StatePaths, job_id: str, record: JobRecord) -> None:
    records = read_job_records(paths)
    records.pop(job_id, None)
    records[job_id] = record
    save_model(paths.jobs, _JobHistory(jobs=dict(list(records.items())[-_MAX_JOBS:])))
