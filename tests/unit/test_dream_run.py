"""The rules of a run: cursor movement, the circuit breaker and the retry policy."""

import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanobot_dreamguard.admin import operations, requeue
from nanobot_dreamguard.causes import Category, Cause
from nanobot_dreamguard.demo.scripts import FACT, MEMORY
from nanobot_dreamguard.dream.result import ServerWindow
from nanobot_dreamguard.history.batching import BatchLimits, Position, build_batch
from nanobot_dreamguard.history.records import Record
from nanobot_dreamguard.storage.dead_letter_queue import list_dead_letters
from nanobot_dreamguard.storage.evaluations import EvaluationOutcome, ModelEvaluation, Trust
from nanobot_dreamguard.storage.state import ModelRole
from testbed.scenarios import build_facts, build_marked_facts
from tests.unit.fake_host import FakeHost, change_nothing, loop_forever, save_batch


def list_saved_facts(host):
    return FACT.findall(host.read_text())


def list_batch_sizes(host):
    return [len(result.plan.batch.records) for result in host.run.history.results]


def fail_on_records(*numbers):
    def process_batch(tools):
        is_bad = any(f"Fact {number}:" in tools.text for number in numbers)
        return Cause.REJECTED if is_bad else save_batch(tools)

    return process_batch


def test_adding_notes_commits_with_the_default_prompt_and_no_evaluation(host):
    host.append_history(*build_marked_facts(3))
    assert host.run_dream(save_batch)["outcome"] == "completed"
    assert (host.cursor, host.run.history.last.plan.uses_default_prompt) == (3, True)
    assert not host.list_events("evaluated")


def test_any_model_may_decline_transient_records(host):
    host.append_history("- [ephemeral] Busy today.\n- [skip] Hello.", "(nothing)")
    assert (host.run_dream(change_nothing)["outcome"], host.cursor) == ("completed", 2)
    assert not host.list_events("evaluated")


@pytest.mark.parametrize(("outcome", "cursor"), [("passed", 10), ("failed", 1), ("unfinished", 1)])
def test_only_the_evaluation_makes_a_decline_final(host, outcome, cursor):
    host.evaluation_outcome = EvaluationOutcome(outcome)
    host.append_history("- [durable] First.")
    host.run_dream(save_batch)
    for fact in build_marked_facts(9):
        host.append_history(fact)
        host.run_dream(change_nothing)
    assert (host.cursor, len(host.list_events("evaluated"))) == (cursor, 1)


@pytest.mark.parametrize(
    ("outcomes", "age_days", "is_trusted", "is_due"),
    [
        ("passed", 29, True, False),
        ("passed", 31, True, True),
        ("passed unfinished", 0.5, True, False),
        ("passed failed", 2, False, True),
        ("failed passed", 0.5, False, False),
        ("failed passed unfinished passed", 2, True, False),
    ],
)
def test_trust_follows_the_last_two_verdicts(outcomes, age_days, is_trusted, is_due):
    moment = datetime.now(UTC) - timedelta(days=age_days)
    trust = Trust([ModelEvaluation(time=moment, model="a", outcome=o) for o in outcomes.split()])
    assert (trust.is_trusted, trust.is_evaluation_due(time.time())) == (is_trusted, is_due)


def test_an_unknown_model_that_changes_nothing_is_asked_again_only_for_a_new_record(host):
    host.append_history(*build_marked_facts(2))
    assert host.run_dream(change_nothing)["outcome"] == "waiting"
    assert (host.run_dream(save_batch)["cause"], host.cursor) == ("no_new_record", 0)
    host.append_history("- [durable] Fact 3: item 3 is noted.")
    assert (host.run_dream(save_batch)["outcome"], list_saved_facts(host)) == (
        "completed",
        build_facts(3),
    )


def test_three_unchanged_runs_open_the_circuit(host):
    causes = []
    for fact in build_marked_facts(4):
        host.append_history(fact)
        causes.append(host.run_dream(change_nothing)["cause"])
    assert (causes, host.cursor) == (["nothing_saved"] * 3 + ["resting"], 0)


def test_a_pass_of_try_makes_the_declines_of_a_model_with_an_open_circuit_stand(host):
    for fact in build_marked_facts(3):
        host.append_history(fact)
        host.run_dream(change_nothing)
    host.trust_model()
    assert (host.run_dream(change_nothing)["outcome"], host.cursor) == ("completed", 3)


def test_a_declined_batch_goes_to_the_dead_letter_queue_if_the_model_copes_later(host):
    def save_permanent_facts(tools):
        return save_batch(tools) if "[permanent]" in tools.text else None

    host.append_history(*(f"- [durable] Trivia {index}." for index in range(25)))
    host.run_dream(save_permanent_facts)
    host.append_history(*build_marked_facts(1))
    assert host.run_dream(save_permanent_facts)["outcome"] == "completed"
    assert (list_saved_facts(host), host.cursor) == (build_facts(1), 26)
    assert (host.run.skipped_count, len(list_dead_letters(host.paths))) == (20, 20)


def test_batches_grow_while_a_backlog_drains(host):
    host.append_history(*build_marked_facts(1500))
    host.run_dream(lambda _: Cause.PROVIDER_ERROR)
    assert host.run_dream(save_batch)["outcome"] == "completed"
    assert list_batch_sizes(host)[:8] == [20, 20, 40, 40, 80, 80, 160, 160]


def test_two_failed_runs_open_the_circuit_and_each_trigger_allows_one_probe(host):
    host.append_history(*build_marked_facts(3))
    requests = [host.run_dream(loop_forever)["requests"] for _ in range(4)]
    assert (requests, host.cursor, host.state.has_backlog) == ([10, 15, 0, 0], 0, True)
    for wake in (
        host.advance_one_day,
        lambda: operations.resume_dream(host.store),
        lambda: setattr(host, "config_hash", "other"),
    ):
        wake()
        assert [host.run_dream(loop_forever)["attempts"] for _ in range(2)] == [3, 0]
    assert host.run_dream(loop_forever, is_manual=True)["attempts"] == 3
    assert not host.list_events("skipped")


@pytest.mark.parametrize("weak", [loop_forever, change_nothing])
@pytest.mark.parametrize("change", ["another model", "the same, a day later"])
def test_the_backlog_drains_in_order_once_a_model_works(host, weak, change):
    for number in range(0, 90, 15):
        host.append_history(*build_marked_facts(90)[number : number + 15])
        host.run_dream(weak)
    if change == "another model":
        host.models[ModelRole.PRIMARY] = "good"
    else:
        host.advance_one_day()
    assert (host.run_dream(save_batch)["outcome"], list_saved_facts(host)) == (
        "completed",
        build_facts(90),
    )
    assert max(list_batch_sizes(host)) < 90
    assert not (host.state.has_backlog or host.state.alert_active)


def test_a_backlog_drains_within_the_budget_of_each_run(host):
    host.append_history(*build_marked_facts(60))
    host.run_dream(lambda _: Cause.PROVIDER_ERROR)
    host.settings["maxTokens"] = 200
    assert (host.run_dream(save_batch)["outcome"], host.cursor, host.state.has_backlog) == (
        "partial",
        40,
        True,
    )
    assert (host.run_dream(save_batch)["outcome"], list_saved_facts(host)) == (
        "completed",
        build_facts(60),
    )


@pytest.mark.parametrize("bad", [(1,), (8,), (17,), (3, 4)])
@pytest.mark.parametrize("allowed", [1, 2, 5])
def test_a_bad_record_is_skipped_and_blocks_nothing(host, bad, allowed):
    host.settings["maxFailedAttempts"] = allowed
    host.append_history(*build_marked_facts(18))
    for _ in range(12):
        if host.cursor < 18 and host.run_dream(fail_on_records(*bad)).get("cause") == "resting":
            host.advance_one_day()
    assert list_saved_facts(host) == [
        fact for n, fact in enumerate(build_facts(18), 1) if n not in bad
    ]
    assert [event["cursor"] for event in host.list_events("skipped")] == [*bad]
    assert len(requeue.requeue_dead_letters(host.store).skipped_records) == len(bad)
    host.run_dream(save_batch)
    assert sorted(list_saved_facts(host)) == sorted(build_facts(18))


def test_a_trusted_model_that_fails_on_one_record_goes_on_when_another_comes(host):
    host.append_history(*build_marked_facts(1))
    host.run_dream(save_batch)
    host.append_history(build_marked_facts(2)[1])
    assert [host.run_dream(fail_on_records(2))["outcome"] for _ in range(3)][-1] == "waiting"
    host.append_history(build_marked_facts(3)[2])
    assert (host.run_dream(fail_on_records(2))["outcome"], host.cursor) == ("completed", 3)


def test_a_model_that_finishes_only_empty_records_gets_none_skipped(host):
    def fails_on_facts(tools):
        return Cause.REJECTED if "Fact" in tools.text else None

    host.append_history(
        build_marked_facts(2)[0], "(nothing)", build_marked_facts(2)[1], "(nothing)"
    )
    for _ in range(4):
        host.run_dream(fails_on_facts, is_manual=True)
    assert (host.cursor, host.list_events("skipped")) == (0, [])


@pytest.mark.parametrize(
    "cause",
    [cause for cause in Cause if cause.category in (Category.EXTERNAL, Category.INTERRUPTED)],
)
def test_an_external_failure_changes_no_limit_and_is_not_retried(host, cause):
    host.models[ModelRole.RESCUE] = "strong"
    host.append_history(*build_marked_facts(3))
    assert [host.run_dream(lambda _: cause)["attempts"] for _ in range(4)] == [1] * 4
    assert (host.state.primary.failed_run_count, host.state.primary.batch_limits, host.cursor) == (
        0,
        BatchLimits(),
        0,
    )


@pytest.mark.parametrize("weak", [loop_forever, change_nothing])
def test_the_rescue_model_takes_over_and_in_time_is_asked_first(host, weak):
    host.models[ModelRole.RESCUE] = "strong"
    attempts = []
    for fact in build_marked_facts(5):
        host.append_history(fact)
        model = lambda tools: (weak if tools.plan.role is ModelRole.PRIMARY else save_batch)(tools)  # noqa: E731
        attempts.append(host.run_dream(model)["attempts"])
    assert (list_saved_facts(host), attempts[0], attempts[-1]) == (build_facts(5), 2, 1)


def test_batches_shrink_after_failures_and_grow_back(host):
    host.append_history(*build_marked_facts(20))
    host.run_dream(lambda _: Cause.CHURN)
    assert list_batch_sizes(host) == [20, 7]
    host.run_dream(save_batch)
    assert list_batch_sizes(host) == [1, 1, 2, 2, 4, 4, 6]


def test_a_cut_window_outlasts_new_settings_but_not_a_larger_prompt(host):
    def cut_short(tools):
        tools.attempt.window = ServerWindow(4096, 3000)
        return Cause.PROMPT_CUT

    def report_tokens(tokens):
        return lambda tools: (
            setattr(tools.attempt, "max_prompt_tokens", tokens) or save_batch(tools)
        )

    host.append_history(*build_marked_facts(1))
    host.run_dream(cut_short)
    host.config_hash = "other"
    host.run_dream(report_tokens(4000))
    assert (
        host.state.primary.batch_limits.window_tokens,
        host.state.primary.batch_limits.window_bytes,
    ) == (
        4096,
        2192,
    )
    host.append_history("- More.")
    host.run_dream(report_tokens(5000))
    assert host.state.primary.batch_limits.window_tokens is None


def test_the_stall_timeout_doubles_and_comes_down_again(host):
    host.append_history(*build_marked_facts(9))
    host.run_dream(
        lambda tools: (
            Cause.STALLED_CHECKPOINT if tools.plan.attempt_number == 1 else save_batch(tools)
        )
    )
    assert [result.plan.limits.stall_timeout_seconds for result in host.run.history.results] == [
        900,
        1800,
    ]
    assert (list_batch_sizes(host), host.state.primary.batch_limits.stall_count) == ([9, 9], 0)


def add_heading(tools):
    tools.append_text(MEMORY, f"## Section {tools.plan.attempt_number}")


def wipe_memory(tools):
    for _ in range(2):
        tools.write_file(MEMORY, "# Memory")


SCRIPTS = [
    save_batch,
    change_nothing,
    loop_forever,
    add_heading,
    wipe_memory,
    fail_on_records(2, 5),
    lambda _: Cause.PROVIDER_ERROR,
]


@given(
    st.lists(st.integers(0, 25), max_size=6),
    st.randoms(),
    st.sampled_from(["failed", "unfinished"]),
)
def test_the_cursor_passes_only_records_that_are_saved_or_in_the_dead_letter_queue(
    arrivals, rng, outcome
):
    with tempfile.TemporaryDirectory() as root:
        host = FakeHost(Path(root))
        host.evaluation_outcome = EvaluationOutcome(outcome)
        record_count = 0
        for new_count in arrivals:
            host.append_history(*build_marked_facts(record_count + new_count)[record_count:])
            record_count += new_count
            if host.cursor < record_count:
                host.run_dream(
                    lambda tools: rng.choice(SCRIPTS)(tools), is_manual=new_count % 2 == 0
                )
        skipped = FACT.findall("".join(path.read_text() for path in list_dead_letters(host.paths)))
        assert sorted([*list_saved_facts(host), *skipped]) == sorted(build_facts(host.cursor))


@given(
    st.lists(st.tuples(st.text("ab 茶😀", min_size=1), st.sampled_from([1, 300])), min_size=1),
    st.integers(1000, 9000),
    st.sampled_from([None, 1, 7]),
)
def test_batches_cover_every_character_once_and_the_cursor_never_runs_ahead(
    parts, max_bytes, records
):
    texts = [text * times for text, times in parts]
    backlog = [Record(3 * n + 1, "", text, text, text) for n, text in enumerate(texts)]
    at = Position()
    seen = ""
    while left := [record for record in backlog if record.cursor > at.cursor]:
        piece = build_batch(left, at, BatchLimits(max_records=records, inline=True), max_bytes)
        new = "".join(
            r.text.removeprefix("[continued from the last batch] ") for r in piece.records
        )
        assert 0 < len(new.encode()) <= max_bytes
        at = piece.end
        seen += new
        assert seen.startswith("".join(r.text for r in backlog if r.cursor <= at.cursor))
    assert seen == "".join(texts)
