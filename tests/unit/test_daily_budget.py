"""The ledger and the daily budget, with time under the test's control."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from nanobot_dreamguard.settings import Settings
from nanobot_dreamguard.storage.daily_budget import DailyBudget
from nanobot_dreamguard.storage.usage_ledger import Account, UsageLedger
from nanobot_dreamguard.times import DAY_SECONDS
from nanobot_dreamguard.tokens import TokenCounts

HOUR_SECONDS = 3600


@pytest.fixture
def clock():
    return Mock(return_value=1.8e9)


def build_budget(directory, clock, **settings):
    return DailyBudget(UsageLedger(directory, clock), Settings.model_validate(settings))


def spend_tokens(budget, tokens, job="dream", model="claude-opus-4-5"):
    budget.ledger.add_request(Account(job), "cron", "anthropic", model, TokenCounts(tokens))
    budget.ledger.flush()


def test_the_budget_covers_any_24_hours_and_is_shared_between_processes(clock, tmp_path):
    first, second = (build_budget(tmp_path, clock, dailyTokens=100) for _ in range(2))
    start = clock()
    for _ in range(4):
        spend_tokens(second, 40)
        clock.return_value += 5 * HOUR_SECONDS
    assert (first.get_spent_tokens(), first.get_reset_time()) == (160, start + 29 * HOUR_SECONDS)
    assert [budget.ledger.claim_notice("a") for budget in (first, second)] == [True, False]
    clock.return_value = first.get_reset_time()
    assert not first.is_spent()


def test_spending_under_a_fast_clock_blocks_nothing_once_it_is_set_right(clock, tmp_path):
    budget = build_budget(tmp_path, clock, dailyTokens=100)
    clock.return_value += 30 * DAY_SECONDS
    spend_tokens(budget, 500)
    clock.return_value -= 30 * DAY_SECONDS
    assert not budget.is_spent()


def test_daily_cost_counts_dollars_and_names_the_models_with_no_price(clock, tmp_path):
    budget = build_budget(tmp_path, clock, dailyCost="$0.5", dailyTokens=10**9)
    spend_tokens(budget, 100_000)
    spend_tokens(budget, 100_000, model="unlisted")
    assert (budget.get_spent_cost(), budget.get_binding_setting()) == (0.5, "dailyCost")
    assert (budget.is_spent(), budget.list_unpriced_models()) == (True, ["unlisted"])


@pytest.mark.parametrize(
    ("tokens", "watch", "hours", "is_deferred"),
    [
        (79, [], 0, False),
        (80, [], 2.9, True),
        (80, [], 3, False),
        (100, [], 3, False),
        (100, ["heartbeat"], 3, True),
    ],
)
def test_the_heartbeat_slows_and_is_deferred_only_if_watched(
    clock, tmp_path, tokens, watch, hours, is_deferred
):
    budget = build_budget(tmp_path, clock, dailyTokens=100, watch=watch)
    spend_tokens(budget, tokens, "heartbeat")
    clock.return_value += hours * HOUR_SECONDS
    assert (budget.find_next_heartbeat_time() is not None) is is_deferred


def test_version_1_entries_still_count(clock, tmp_path):
    (path,) = (Path(__file__).parents[1] / "v3/guard/spend").iterdir()
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    clock.return_value = entries[-1]["time"]
    expected = sum(entry.get("tokens", 0) for entry in entries)
    assert build_budget(path.parent, clock).get_spent_tokens() == expected > 0


def test_deleting_the_files_resets_a_running_ledger(tmp_path):
    ledger = UsageLedger(tmp_path)
    assert [ledger.claim_notice("subject") for _ in range(2)] == [True, False]
    for path in tmp_path.iterdir():
        path.unlink()
    assert ledger.claim_notice("subject")
