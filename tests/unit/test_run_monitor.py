"""The monitor's clocks and budgets, with time under the test's control."""

import pytest

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.run_monitor import RunLimits, RunMonitor
from nanobot_dreamguard.detection.tool_calls import ToolCall
from nanobot_dreamguard.event_log import open_event_log


class Clock:
    now = 1e9

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def build_monitor(tmp_path, clock):
    log = open_event_log(tmp_path / "events", lambda level, line: None)
    return lambda passive=False, **limits: RunMonitor(
        RunLimits(**limits), log, is_passive=passive, clock=clock
    )


def run_turn(monitor, clock, seconds=0, result="same", tokens=10):
    monitor.begin_request()
    if not monitor.abort_cause:
        clock.now += seconds
        monitor.check_timeouts()
        monitor.end_request(tokens)
        monitor.count_turn()
        monitor.evaluate_turn([ToolCall("exec", {}, result)])


def test_slow_cycles_are_hinted_at_half_time_and_stall(build_monitor, clock):
    monitor = build_monitor(stall_timeout_seconds=900)
    for seconds in (0, 500):
        run_turn(monitor, clock, seconds)
    assert monitor.take_hint() and not monitor.abort_cause
    run_turn(monitor, clock, 400)
    assert monitor.abort_cause is Cause.STALLED_CHECKPOINT


def test_progress_resets_the_stall_clock_and_tool_time_does_not_count(build_monitor, clock):
    monitor = build_monitor(stall_timeout_seconds=900)
    for number in range(9):
        run_turn(monitor, clock, 899, str(number))
        clock.now += 5000
    assert (monitor.abort_cause, monitor.longest_idle_seconds) == (None, 899)


def test_a_providers_wait_pauses_the_stall_clock(build_monitor, clock):
    monitor = build_monitor(stall_timeout_seconds=900)
    monitor.begin_request()
    clock.now += 600
    monitor.pause_for_retry(3000)
    assert monitor.get_seconds_until_timeout() == 3300
    clock.now += 3299
    monitor.check_timeouts()
    assert monitor.abort_cause is None
    clock.now += 1
    monitor.check_timeouts()
    assert monitor.abort_cause is Cause.STALLED_CHECKPOINT


@pytest.mark.parametrize(("wait", "cause"), [(0, Cause.BUDGET), (99, Cause.PROVIDER_ERROR)])
def test_time_that_runs_out_during_an_outage_is_not_the_models_fault(
    build_monitor, clock, wait, cause
):
    monitor = build_monitor(timeouts={"maxMinutes": 60})
    monitor.begin_request()
    monitor.pause_for_retry(wait)
    clock.now += 60
    monitor.check_timeouts()
    assert monitor.abort_cause is cause


def test_a_passive_monitor_never_hints_or_ends(build_monitor, clock):
    monitor = build_monitor(passive=True, stall_timeout_seconds=1, max_turns=2)
    for _ in range(20):
        run_turn(monitor, clock, 5)
    assert (monitor.abort_cause, monitor.take_hint(), monitor.usage.turns) == (None, None, 20)


def test_max_tokens_is_overshot_by_one_request_at_most(build_monitor, clock):
    monitor = build_monitor(max_tokens=95)
    while not monitor.abort_cause:
        run_turn(monitor, clock, result=str(monitor.usage))
    assert monitor.usage.tokens == 100
