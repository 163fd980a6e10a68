"""A real `DreamRun` on real files, with a function in place of nanobot and its model."""

import asyncio
import json
from contextlib import suppress
from copy import replace

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.tool_calls import (
    CallLabel,
    Edit,
    FileChange,
    ToolCall,
    ToolOperation,
)
from nanobot_dreamguard.dream.host import DreamHost
from nanobot_dreamguard.dream.run import DreamRun
from nanobot_dreamguard.event_log import read_events
from nanobot_dreamguard.files import append_line, read_or_none
from nanobot_dreamguard.history.records import (
    HISTORY,
    read_cursor,
    read_pending_records,
    read_records,
)
from nanobot_dreamguard.integration import dialect
from nanobot_dreamguard.integration.middleware.base import AbortError
from nanobot_dreamguard.memory.notes import MEMORY, Memory, decode_text
from nanobot_dreamguard.pricing import Spend
from nanobot_dreamguard.settings import Settings
from nanobot_dreamguard.storage.daily_budget import DailyBudget
from nanobot_dreamguard.storage.evaluations import EvaluationOutcome, record_evaluation
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state import ModelRole
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.usage_ledger import UsageLedger
from nanobot_dreamguard.times import DAY_SECONDS


class FakeToolClient:
    """The tools of one attempt. Each call is a turn, and a write returns why it failed."""

    def __init__(self, attempt, model):
        self.attempt = attempt
        self.plan = attempt.plan
        self.text = "\n".join(record.content for record in self.plan.batch.records)
        attempt.answering_models[model] += 1

    def read_file(self, path, first_line=1):
        lines = range(first_line, first_line + 5)
        self._end_turn(
            ToolCall("read", {}, "", operation=ToolOperation.READ, path=path, lines=lines)
        )

    def write_file(self, path, text):
        return self._apply_edit(Edit(path, None, text))

    def append_text(self, path, text):
        return self._apply_edit(Edit(path, "", text))

    def replace_text(self, path, old, new):
        return self._apply_edit(Edit(path, old, new))

    def _apply_edit(self, edit):
        attempt = self.attempt
        path = attempt.memory.workspace / edit.path
        before = decode_text(read_or_none(path))
        call = ToolCall("patch", {}, "Error", True, operation=ToolOperation.WRITE, path=edit.path)
        if not edit.matches_text(before) or edit.path.startswith("denied"):
            attempt.record_failed_write([edit])
            self._end_turn(call)
            return "failed"
        after = edit.apply_to(before)[1]
        changes = [FileChange(edit.path, before, after, edit.old is None)]
        if violation := attempt.validate_write(changes, list):
            self._end_turn(call)
            return violation.reason
        attempt.log_before_image(path, after.encode())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(after.encode())
        attempt.log_after_images({path: after.encode()})
        attempt.record_write(changes, was_predicted=True)
        self._end_turn(call._replace(error=False, changes=changes))
        return None

    def _end_turn(self, call):
        monitor = self.attempt.monitor
        if monitor.abort_cause:
            raise AbortError
        monitor.end_request(100)
        monitor.count_turn()
        call = self.attempt.quota.apply_quota(call._replace(label=CallLabel(call.tool, call.path)))
        self.attempt.record_turn("", monitor.evaluate_turn([call]))


def save_batch(tools):
    tools.append_text(MEMORY, tools.text)


def change_nothing(_tools):
    pass


def loop_forever(tools):
    while True:
        tools.read_file(MEMORY)


class FakeHost:
    def __init__(self, root):
        self.root = root.resolve()
        self.paths = StatePaths(self.root, self.root / "data", "id")
        self.store = StateStore(self.paths)
        self.models = {ModelRole.PRIMARY: "weak"}
        self.settings = {}
        self.config_hash = "first"
        self.evaluation_outcome = EvaluationOutcome.FAILED
        self.write_text(MEMORY, "# Memory\n")

    def write_text(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(text.encode())

    def read_text(self, name=MEMORY):
        return decode_text(read_or_none(self.root / name))

    def append_history(self, *contents):
        first_cursor = len(read_records(self.root / HISTORY)) + 1
        records = (
            {"cursor": cursor, "timestamp": "2027-01-01 10:00", "content": content}
            for cursor, content in enumerate(contents, first_cursor)
        )
        append_line(self.root / HISTORY, "\n".join(map(json.dumps, records)))

    def trust_model(self):
        for _ in range(2):
            record_evaluation(self.paths, self.models[ModelRole.PRIMARY], EvaluationOutcome.PASSED)

    def advance_one_day(self):
        primary = replace(self.state.primary, tried_at=self.state.primary.tried_at - DAY_SECONDS)
        self.store.write(replace(self.state, primary=primary))

    def run_dream(self, script, *, is_manual=False):
        """Return the `finished` event. `script` may return a cause, as nanobot would."""

        async def run_attempt(attempt):
            with suppress(AbortError):
                cause = script(FakeToolClient(attempt, self.models[attempt.plan.role]))
                return cause if isinstance(cause, Cause) else None

        async def evaluate_model(_model, _attempt):
            return self.evaluation_outcome, Spend()

        records = read_pending_records(self.root)[:20]
        host = DreamHost(
            run_attempt=run_attempt,
            evaluate_model=evaluate_model,
            memory=Memory(self.root, dialect.get_template_keys(), dialect.is_loadable_skill),
            models=self.models,
            max_batch_bytes=dict.fromkeys(ModelRole, 30_000),
            start_cursor=self.cursor,
            target_cursor=records[-1].cursor,
            prompt="\n".join(record.text for record in records),
            is_manual=is_manual,
            config_hash=self.config_hash,
        )
        settings = Settings.model_validate({"enabled": True, **self.settings})
        self.run = DreamRun(
            host, settings, self.store, DailyBudget(UsageLedger(self.paths.spend), settings)
        )
        asyncio.run(self.run.execute())
        assert not self.list_events("error")
        return self.list_events("finished")[-1]

    def list_events(self, name):
        events = reversed(list(read_events(self.paths.events)))
        return [event for event in events if event["event"] == f"dreamguard.{name}"]

    @property
    def cursor(self):
        return read_cursor(self.root)

    @property
    def state(self):
        return self.store.read()
