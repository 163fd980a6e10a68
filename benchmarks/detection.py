"""Which runs are stopped, and after how many requests."""

import gzip
import json
from statistics import median

from benchmarks import hermes
from benchmarks.common import create_gateway, format_target, measure_seconds
from nanobot_dreamguard.cli.traces import read_traces
from nanobot_dreamguard.detection.loop_detector import LoopDetector
from nanobot_dreamguard.diagnostics.replay import replay_turns
from nanobot_dreamguard.diagnostics.transcripts import read_transcripts
from nanobot_dreamguard.integration.dialect import describe_call
from nanobot_dreamguard.integration.instance import locate_instance
from nanobot_dreamguard.settings import DEFAULT_JOB_MAX_IDLE_TURNS, DEFAULT_MAX_IDLE_TURNS
from testbed.scenarios import (
    BUSY_RUNAWAYS,
    HEALTHY,
    HINTABLE,
    MORE_RUNAWAYS,
    RUNAWAYS,
    build_facts,
    build_history,
    loop_on_large_batch,
    seed_scenario,
)


def _run_scenario(bot, script, **settings):
    """Run `script` on a fresh install, where the model has not been evaluated."""
    bot.reset()
    bot.configure_guard(**settings)
    seed_scenario(bot, script)
    return bot.run_dream(script)


def _compare_guards(stock, guarded, script, hermes_wheel):
    """Return the request count, and whether the run was stopped, for each guard."""
    _run_scenario(stock, script, enabled=False)
    outcome = _run_scenario(guarded, script, maxFailedAttempts=1)["outcome"]
    results = {
        "stock": (stock.model.requests, False),
        "dreamguard": (guarded.model.requests, outcome != "completed"),
    }
    if hermes_wheel:
        transcript = read_transcripts(locate_instance(stock.config_path, stock.workspace))[-1]
        stop = hermes.find_stop(hermes_wheel, transcript.turns)
        results["Hermes"] = (stop[0], True) if stop else results["stock"]
    return results


def measure_runaways(options):
    runaways = {name: script for name, (script, _) in (RUNAWAYS | MORE_RUNAWAYS).items()}
    healthy = HEALTHY | HINTABLE
    rows = {}
    with create_gateway(is_stock=True) as stock, create_gateway() as guarded:
        stock.start()
        guarded.start()
        for name, script in (runaways | healthy).items():
            rows[name] = _compare_guards(stock, guarded, script, options.hermes)
            yield f"{name} (requests, stopped): {rows[name]}"
    for guard in rows[name]:
        counts = [rows[name][guard][0] for name in runaways]
        stopped_count = sum(rows[name][guard][1] for name in healthy)
        yield (
            f"{guard}: {sum(counts)} requests in {len(counts)} runaways, worst {max(counts)}; "
            f"stopped {stopped_count} of {len(healthy)} healthy runs"
        )


def measure_recovery(_options):
    with create_gateway() as bot:
        bot.set_history(build_facts(60))
        bot.model.script = loop_on_large_batch
        bot.schedule_dream()
        bot.start()
        bot.wait_until(lambda: any(event["cursor"] == 60 for event in bot.read_events("finished")))
        run_count = len(bot.read_events("finished"))
        yield f"loops on large batches, 60 records: {run_count} runs, {bot.model.requests} requests"
    with create_gateway() as bot:
        bot.start()
        for name, script in BUSY_RUNAWAYS.items():
            bot.reset()
            bot.set_history(build_history(script))
            bot.run_dream(script)
            yield f"{name}, a whole run: {bot.model.requests} requests"


def measure_traces(options):
    if not options.traces:
        yield "skipped: pass --traces FILE"
        return
    path = options.traces
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        successes = [bool(json.loads(line).get("success")) for line in file if line.strip()]
    runs = [turns for _, turns in read_traces(path)]
    stop_calls = {}
    for limit in (DEFAULT_MAX_IDLE_TURNS, DEFAULT_JOB_MAX_IDLE_TURNS):
        stops = (replay_turns(turns, max_idle_turns=limit) for turns in runs)
        stop_calls[f"dreamguard at {limit}"] = [stop and stop.call for stop in stops]
    if options.hermes:
        stops = (hermes.find_stop(options.hermes, turns) for turns in runs)
        stop_calls["Hermes"] = [stop and stop[1] for stop in stops]
    for guard, calls in stop_calls.items():
        stopped = [row for row in zip(calls, runs, successes, strict=True) if row[0]]
        false_count = sum(is_success for *_, is_success in stopped)
        saved_count = sum(
            sum(map(len, turns)) - call for call, turns, is_success in stopped if not is_success
        )
        yield f"{guard}: {false_count} successful runs stopped, {saved_count} calls saved"
    microseconds = median(seconds for turns in runs for seconds in _time_calls(turns)) * 1e6
    yield f"detector: median {microseconds:.0f} µs a call {format_target(microseconds, 50)}"


def _time_calls(turns):
    detector = LoopDetector()

    def observe_calls(calls):
        detector.observe_turn([describe_call(call) for call in calls])

    for calls in turns:
        yield from [measure_seconds(observe_calls, calls) / len(calls)] * len(calls)
