"""Connects a running guard to its operator: notices, health, chat commands and migrations."""

import asyncio
from collections.abc import Sequence
from copy import replace
from typing import Any

from nanobot_dreamguard.admin.migrations.upgrade import migrate_data, take_upgrade_notices
from nanobot_dreamguard.event_log import format_exception
from nanobot_dreamguard.events import Error, Notice
from nanobot_dreamguard.integration.config import get_cli_options
from nanobot_dreamguard.integration.guard import Guard
lazy from nanobot_dreamguard.admin.chat_commands import answer_command
lazy from nanobot_dreamguard.diagnostics.health_checks import find_issues, read_effective_state
lazy from nanobot_dreamguard.diagnostics.notices import (
    NoticeBuilder,
    list_budget_notices,
    list_dream_notices,
)
lazy from nanobot_dreamguard.diagnostics.remediation import RemediationFormatter
lazy from nanobot_dreamguard.dream.run import DreamRun
lazy from nanobot_dreamguard.integration.chats import list_recent_chats
lazy from nanobot_dreamguard.integration.job import Chat, Job
lazy from nanobot_dreamguard.storage.daily_budget import DailyBudget
lazy from nanobot_dreamguard.storage.job_history import JobRecord
lazy from nanobot_dreamguard.storage.usage_ledger import UsageLedger


class GuardSupervisor:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    def build_formatter(self, reader: str | None = None) -> RemediationFormatter:
        guard = self.guard
        return RemediationFormatter(
            guard.loaded_config,
            guard.budget,
            guard.time_zone,
            get_cli_options(guard.config_path),
            reader,
        )

    def migrate_data(self) -> bool:
        guard = self.guard
        try:
            migrate_data(guard.store)
        except (OSError, ValueError) as error:
            guard.log(
                Error(message=f"cannot migrate {guard.paths.forgotten} ({format_exception(error)})")
            )
            return False
        return True

    def is_healthy(self) -> bool:
        guard = self.guard
        state = read_effective_state(guard.store, guard.loaded_config)
        # This runs in a thread, so it must not share the guard's ledger.
        budget = DailyBudget(UsageLedger(guard.paths.spend), guard.settings)
        issues = find_issues(guard.paths, state, replace(self.build_formatter(), budget=budget))
        return not any(issue.status.is_failure for issue in issues)

    async def report_dream_run(self, run: DreamRun) -> None:
        notices = list_dream_notices(run, self.guard.ledger)
        for build_text in [*take_upgrade_notices(self.guard.store), *notices]:
            await self.send_notice(build_text)
        await self.report_budget()

    async def report_budget(self) -> None:
        if self.guard.settings.is_enforcing:
            for build_text in list_budget_notices(self.guard.budget):
                await self.send_notice(build_text)

    async def report_job(self, job: Job, record: JobRecord) -> None:
        """The notice goes to the job's own chat, and to `notify`."""

        def build_text(formatter: RemediationFormatter) -> str:
            return formatter.describe_job(record, is_running=record.pid is not None).text

        if not (job.is_unattended and job.chat):
            await self.send_notice(build_text)
            return
        notify = self.guard.settings.notify
        chats = [_parse_chat(notify)] if notify and notify != job.chat.address else []
        if not record.stopped or job.kind == "subagent":  # or else it has heard with the answer
            chats.append(job.chat)
        await self.send_notice(build_text, chats)

    async def send_notice(
        self, build_text: NoticeBuilder, chats: Sequence[Chat] | None = None
    ) -> None:
        """By default it goes to `notify`, or else to the chat that the heartbeat would use."""
        guard = self.guard
        guard.log(Notice(message=build_text(self.build_formatter())))
        if chats is None:
            chats = [_parse_chat(address) for address in await self._find_default_addresses()]
        for chat in chats:
            text = build_text(self.build_formatter(chat.address))
            await guard.notifier.deliver_text(chat, f"dreamguard: {text}")

    async def answer_command(self, context: Any, words: list[str]) -> Any:
        return await answer_command(self, context.msg, words)

    async def _find_default_addresses(self) -> list[str]:
        guard = self.guard
        if guard.settings.notify:
            return [guard.settings.notify]
        return (
            await asyncio.to_thread(list_recent_chats, guard.paths, guard.loaded_config.channels)
        )[:1]


def _parse_chat(address: str) -> Chat:
    channel, _, chat_id = address.partition(":")
    return Chat(channel, chat_id)
