"""The notices that a Dream run, or the daily budget, leads to."""

from collections.abc import Callable, Iterator

from nanobot_dreamguard.causes import Category, has_category
from nanobot_dreamguard.diagnostics.remediation import RemediationFormatter
from nanobot_dreamguard.dream.circuit_breaker import are_all_tripped
from nanobot_dreamguard.dream.state_updates import ALERT_AFTER_FAILURES
from nanobot_dreamguard.storage.daily_budget import WARNING_SHARE, DailyBudget
from nanobot_dreamguard.storage.transaction import DAMAGED_UNDO_LOG
from nanobot_dreamguard.storage.usage_ledger import UsageLedger
lazy from nanobot_dreamguard.dream.run import DreamRun

#: Words a notice for one reader.
type NoticeBuilder = Callable[[RemediationFormatter], str]


def list_dream_notices(run: DreamRun, ledger: UsageLedger) -> Iterator[NoticeBuilder]:
    before = run.initial_state
    after = run.final_state
    windows = [result.window.tokens for result in run.history.results if result.window]
    if windows:
        yield lambda formatter: formatter.describe_window(windows[-1]).text
    if after.damaged_at != before.damaged_at:
        yield lambda _: f"Check your memory files: {DAMAGED_UNDO_LOG}."
    is_reported = are_all_tripped(after) and has_category(after.cause, Category.MODEL)
    if are_all_tripped(after) and not are_all_tripped(before):
        yield lambda formatter: formatter.describe_open_circuit(after).text
    elif before.failures < after.failures == ALERT_AFTER_FAILURES and not is_reported:
        yield lambda formatter: formatter.describe_failures(after).text
    elif before.alert_active and not after.alert_active:
        yield lambda _: "Dream has recovered, and no records are waiting."
    if run.skipped_count:
        yield lambda formatter: formatter.describe_dead_letters(run.skipped_count).text
    if (pruning := run.pruning) and ledger.claim_notice("pruned"):
        yield lambda formatter: formatter.describe_pruning(pruning).text


def list_budget_notices(budget: DailyBudget) -> Iterator[NoticeBuilder]:
    share = budget.get_spent_share()
    if share >= 1:
        if budget.ledger.claim_notice("budget spent"):
            yield lambda formatter: formatter.describe_spent_budget().text
    elif share >= WARNING_SHARE and budget.ledger.claim_notice("budget low"):
        yield lambda formatter: formatter.describe_low_budget().text
    if (models := budget.list_unpriced_models()) and budget.ledger.claim_notice("unpriced"):
        yield lambda formatter: formatter.describe_unpriced_models(models).text
