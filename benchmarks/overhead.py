"""The time that the guard adds to healthy runs, against a gateway without the plugin."""

import time
from functools import partial
from statistics import median

from benchmarks.common import create_gateway, format_target, measure_seconds
from nanobot_dreamguard.demo.scripts import read_file
from nanobot_dreamguard.integration.dialect import READS_HISTORY
from testbed.jobs import schedule_job
from testbed.scenarios import HEALTHY, LONG, build_history

_PAIR_COUNT = 31


def _measure_pairs(measure, stock, guarded):
    """Return (stock, guarded) pairs. The order alternates, and the first pair is a warm-up."""
    pairs = []
    for index in range(_PAIR_COUNT + 1):
        bots = (stock, guarded) if index % 2 else (guarded, stock)
        seconds = {bot: measure(bot) for bot in bots}
        pairs.append((seconds[stock], seconds[guarded]))
    return pairs[1:]


def _time_dream(bot):
    bot.reset()
    script = bot.model.script = HEALTHY["edit and verify"]
    bot.set_history(history := build_history(script))
    if not READS_HISTORY:  # stock 0.3.5 gives all Dreams in one second the same session
        time.sleep(1 - time.time() % 1)
    seconds = measure_seconds(bot.send_dream)
    assert bot.cursor == len(history)
    return seconds


def _read_pages(timestamps, _conversation):
    timestamps.append(time.perf_counter())
    yield from (read_file(LONG, offset=index + 1, limit=1) for index in range(40))
    timestamps.append(time.perf_counter())


def _time_job(bot, **settings):
    timestamps = []
    bot.reset()
    bot.configure_guard(**settings)
    chat = bot.open_chat()
    schedule_job(bot, chat, partial(_read_pages, timestamps))
    while chat.receive_message() != "Done.":  # a notice may come first
        pass
    return timestamps[1] - timestamps[0]


def _time_chat(bot):
    timestamps = []
    bot.reset()
    bot.configure_guard(watch=["chat"])
    bot.model.chat_script = partial(_read_pages, timestamps)
    bot.open_chat().ask("Go")
    return timestamps[1] - timestamps[0]


def measure_overhead(_options):
    cases = (
        ("Dream, 40 edits and 40 reads", _time_dream, 1.05),
        ("cron job, 40 calls", _time_job, 1.02),
        ("cron job under a budget", partial(_time_job, dailyTokens=10**12, dailyCost=10**6), 1.03),
        ("watched chat, 40 calls", _time_chat, 1.02),
    )
    with create_gateway(is_stock=True) as stock, create_gateway() as guarded:
        stock.start()
        guarded.start()
        for name, measure, limit in cases:
            pairs = _measure_pairs(measure, stock, guarded)
            ratio = median(guarded_time / stock_time for stock_time, guarded_time in pairs)
            stock_seconds = median(stock_time for stock_time, _ in pairs)
            yield f"{name}: stock {stock_seconds:.3f} s, {ratio:.3f} {format_target(ratio, limit)}"


def _time_startup(bot):
    seconds = measure_seconds(bot.start)
    bot.kill()
    return seconds


def measure_startup(_options):
    with create_gateway(is_stock=True) as stock, create_gateway() as guarded:
        pairs = _measure_pairs(_time_startup, stock, guarded)
    stock_ms = median(stock_time for stock_time, _ in pairs) * 1000
    added_ms = median(guarded_time - stock_time for stock_time, guarded_time in pairs) * 1000
    yield f"stock {stock_ms:.0f} ms, added {added_ms:.0f} ms {format_target(added_ms, 100)}"
