"""What ends up in memory, and what a model that cannot do Dream costs."""

import time

from benchmarks.common import create_gateway, format_target
from nanobot_dreamguard.demo.scripts import FACT, MEMORY
from testbed.capable import CAPABLE_DREAMS, list_interventions, replay_dreams
from testbed.scenarios import (
    DAMAGING,
    FULL_MEMORY,
    INCAPABLE,
    build_facts,
    build_marked_facts,
    reread_while_possible,
)

_RUNS_PER_DAY = 12
_DREAM_COMPLETED = "Cron: job 'dream' completed"


def measure_capable_dreams(_options):
    with create_gateway() as bot:
        bot.start()
        for name, case in CAPABLE_DREAMS.items():
            bot.clear_state()
            expected = replay_dreams(bot, case, enabled=False)
            stock_count = bot.model.requests
            is_same = replay_dreams(bot, case) == expected
            yield (
                f"{name}: {len(bot.read_events('finished'))} Dream(s), same as stock: {is_same}, "
                f"{len(list_interventions(bot))} interventions, "
                f"{bot.model.requests - stock_count} extra requests, "
                f"{len(bot.model.evaluations)} evaluation(s)"
            )


def _leaves_damage(bot, script, *, is_guarded):
    bot.reset()
    bot.configure_guard(enabled=is_guarded)
    bot.model.evaluation_script = INCAPABLE["talks only"]
    bot.write(MEMORY, getattr(script, "memory", FULL_MEMORY))
    before = bot.read_memory_files()
    bot.run_dream(script)
    bot.write(MEMORY, bot.read(MEMORY).replace("!\n", ".\n"))  # a harmless rewording
    return bot.read_memory_files() != before


def measure_damage(_options):
    with create_gateway() as bot:
        bot.start()
        for name, is_guarded in (("stock", False), ("guarded", True)):
            scripts = (script for script, _ in DAMAGING.values())
            count = sum(_leaves_damage(bot, script, is_guarded=is_guarded) for script in scripts)
            yield f"{name}: {count} of {len(DAMAGING)} runs leave damage"
        bot.reset()
        bot.set_history(build_facts(6))
        bot.run_dream(reread_while_possible)
        fact_count = len(FACT.findall(bot.read(MEMORY)))
        yield f"rereads while it can: {fact_count} of 6 facts in {bot.model.requests} requests"


def _wait_for_tick(bot):
    tick_count = bot.log.count(_DREAM_COMPLETED)
    bot.wait_until(lambda: bot.log.count(_DREAM_COMPLETED) > tick_count)


def _count_usage(model):
    evaluations = model.evaluations
    return (
        model.requests + sum(conversation.cost for conversation in evaluations),
        model.tokens + sum(conversation.tokens for conversation in evaluations),
    )


def _run_day(bot, day_index):
    """Return the requests and tokens of 12 scheduled runs, each with a new record."""
    before = _count_usage(bot.model)
    _wait_for_tick(bot)
    for fact in build_marked_facts((day_index + 1) * _RUNS_PER_DAY)[-_RUNS_PER_DAY:]:
        bot.append_history(fact)
        _wait_for_tick(bot)
    return [new - old for old, new in zip(before, _count_usage(bot.model), strict=True)]


def _start_scheduled(bot, script):
    bot.model.script = bot.model.evaluation_script = script
    bot.set_history([])
    bot.schedule_dream()
    bot.start()


def _advance_one_day(bot):
    bot.edit_state(lambda state: state["own"].update(tried_at=time.time() - 86400))
    bot.config_path.with_name("dreamguard-trials.jsonl").unlink(missing_ok=True)


def measure_days(_options):
    """The counts include the evaluations, which these models fail."""
    for name in ("talks only", "reads, then talks", "loops"):
        with create_gateway() as bot:
            _start_scheduled(bot, INCAPABLE[name])
            first_requests, first_tokens = _run_day(bot, 0)
            _advance_one_day(bot)
            second_requests, second_tokens = _run_day(bot, 1)
            pending = f"{bot.get_status()[1]['waiting']['records']} of 24 records pending"
        if name == "loops":  # stock makes 12 x 201 requests
            target = format_target(first_requests, 30)
            yield f"{name}: {first_requests} requests {target}, then {second_requests}; {pending}"
            continue
        with create_gateway(is_stock=True) as bot:
            _start_scheduled(bot, INCAPABLE[name])
            _, stock_tokens = _run_day(bot, 0)
        ratio = first_tokens / stock_tokens
        yield (
            f"{name}: tokens over stock's {ratio:.2f} {format_target(ratio, 0.5)}, "
            f"day two {second_tokens / stock_tokens:.2f}; {pending}"
        )
