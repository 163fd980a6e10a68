"""The health checks that only the command line makes: gateway, nanobot version and config."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from nanobot_dreamguard.diagnostics.health_report import (
    HealthReport,
    build_health_report,
    find_live_run,
)
from nanobot_dreamguard.diagnostics.remediation import (
    HealthIssue,
    HealthStatus,
    RemediationFormatter,
)
from nanobot_dreamguard.integration import dialect
from nanobot_dreamguard.integration.config import LoadedConfig
from nanobot_dreamguard.integration.instance import Instance
from nanobot_dreamguard.settings import SECTION
from nanobot_dreamguard.storage.daily_budget import DailyBudget
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.usage_ledger import UsageLedger
lazy from nanobot_dreamguard.integration.compatibility import find_incompatibility

type ExtraCheck = Callable[[StatePaths, RemediationFormatter], Iterable[HealthIssue]]


class InstanceReport(NamedTuple):
    instance: Instance
    health: HealthReport
    pid: int | None  # of the gateway
    is_armed: bool
    is_compatible: bool
    overdue_since: float | None


def build_formatter(instance: Instance, config: LoadedConfig) -> RemediationFormatter:
    budget = DailyBudget(UsageLedger(instance.paths.spend), config.settings)
    return RemediationFormatter(config, budget, instance.time_zone, instance.options)


def check_instance(instance: Instance, extra_check: ExtraCheck) -> InstanceReport:
    paths = instance.paths
    pid = instance.find_gateway_pid()
    is_loaded = pid is not None and paths.is_loaded_in(pid)
    formatter = build_formatter(instance, instance.load_config(pid if is_loaded else None))
    is_armed = is_loaded and formatter.settings.enabled
    # The compatibility check is slow, and a gateway that has loaded the guard has passed it.
    needs_check = not is_loaded and (pid or dialect.VERSION not in dialect.TESTED_VERSIONS)
    incompatibility = find_incompatibility() if needs_check else None
    overdue_since = None
    if pid and is_armed and not find_live_run(paths):
        overdue_since = instance.find_overdue_time(pid, time.time())

    issues = [
        *formatter.describe_config_problems(_list_config_problems(instance, formatter.config)),
        *extra_check(paths, formatter),
    ]
    if incompatibility:
        next_step = f"Install nanobot-ai {dialect.TESTED_VERSIONS[-1]}."
        issues.append(HealthIssue(HealthStatus.UNGUARDED, f"{incompatibility}.", next_step))
    elif not is_loaded:
        issues += _describe_missing_guard(paths, pid)
    elif overdue_since:
        reason = f"Dream is overdue: it was due at {formatter.format_time(overdue_since)}."
        issues.append(
            HealthIssue(HealthStatus.IDLE, reason, "Look in nanobot's log for a job that hangs.")
        )
    health = build_health_report(StateStore(paths), formatter, issues)
    return InstanceReport(instance, health, pid, is_armed, not incompatibility, overdue_since)


def _list_config_problems(instance: Instance, config: LoadedConfig) -> Iterator[str]:
    yield from config.problems
    if config.settings.rescue_preset and config.settings.rescue_preset not in instance.presets:
        yield f"{SECTION}.rescuePreset names no entry of modelPresets"
    if not instance.dream.enabled:
        yield "Scheduled Dream is off, so only /dream runs it"


def _describe_missing_guard(paths: StatePaths, pid: int | None) -> Iterator[HealthIssue]:
    nearest = paths.find_nearest_existing_path()
    if not nearest.is_dir():
        reason = f"{nearest} is a file, where the guard needs its state directory. Dream is held."
        yield HealthIssue(HealthStatus.FAILING, reason, "Move it away.")
    elif pid is None:
        reason = "No gateway is running, so no Dream is scheduled."
        yield HealthIssue(HealthStatus.IDLE, reason, "Start it with `nanobot gateway`.")
    elif paths.is_writable():  # or else the guard could not register its process
        reason = f"The gateway (pid {pid}) has not loaded the guard."
        next_step = (
            "Restart it. If this stays, the guard is installed in the wrong environment: it is in "
            f"{sys.prefix}, and must be where nanobot is."
        )
        yield HealthIssue(HealthStatus.UNGUARDED, reason, next_step)
