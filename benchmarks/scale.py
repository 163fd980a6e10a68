"""Dream in large workspaces."""

import json
import time
from pathlib import Path
from statistics import median

from benchmarks.common import create_gateway
from nanobot_dreamguard.demo.scripts import (
    FACT,
    MEMORY,
    append_text,
    read_batch,
    read_file,
    save_facts,
)
from testbed.scenarios import PAGES, build_facts

_ROOT = str(Path(__file__).parents[1])
_LARGE_MEMORY = "".join(
    f"- Note {n}: something that is worth remembering.\n" for n in range(21_000)
)
_BACKLOG_RECORDS = 11_000


def _edit_and_verify(dream):
    yield from read_batch(dream)
    for _ in range(10):
        yield append_text(MEMORY, f"- New {time.time_ns()}.\n")
        yield read_file(MEMORY, limit=5)


def _write_wiki(bot):
    for index in range(2000):
        text = f"# Page {index}\n" + "Some text.\n" * 50
        bot.write(f"{PAGES}/topic{index % 40}/page{index}.md", text)


_WORKSPACES = {
    "small": lambda _: None,
    "2,000 wiki pages": _write_wiki,
    "10,000 pending records": lambda bot: bot.set_history(build_facts(10_000)),
    "1 MB memory file": lambda bot: bot.write(MEMORY, _LARGE_MEMORY),
}


def _measure_workspace(prepare_workspace, *, is_guarded):
    code = f"import sys; sys.path.append({_ROOT!r})\n"
    code += f"from benchmarks.probe import install_probe; install_probe({is_guarded})"
    with create_gateway(is_stock=not is_guarded, code=code) as bot:
        bot.defaults["contextWindowTokens"] = 4_000_000  # memory is part of every prompt
        bot.save_config()
        bot.start()
        bot.run_dream(save_facts)  # nanobot's first turn imports its provider
        samples = []
        for _ in range(3):
            bot.reset()
            prepare_workspace(bot)
            bot.run_dream(_edit_and_verify)
            samples.append(json.loads((bot.home / "probe.json").read_text()))
        turn_ms = median(sample["seconds"] for sample in samples) * 1000 / bot.model.requests
    return f"{turn_ms:.0f} ms a turn, lag {max(sample['lag'] for sample in samples) * 1000:.0f} ms"


def measure_workspaces(_options):
    for name, prepare_workspace in _WORKSPACES.items():
        stock = _measure_workspace(prepare_workspace, is_guarded=False)
        guarded = _measure_workspace(prepare_workspace, is_guarded=True)
        yield f"{name}: stock {stock}; guarded {guarded}"


def measure_drain(_options):
    with create_gateway() as bot:
        bot.defaults["contextWindowTokens"] = 4_000_000  # memory grows to 300 KB
        bot.save_config()
        bot.set_history(build_facts(_BACKLOG_RECORDS))
        bot.start()
        started_at = time.perf_counter()
        while bot.cursor < _BACKLOG_RECORDS:
            assert bot.run_dream(save_facts)["outcome"] != "failed"
        yield (
            f"{_BACKLOG_RECORDS:,} records: {len(FACT.findall(bot.read(MEMORY))):,} facts saved in "
            f"{len(bot.read_events('finished'))} runs, {bot.model.requests} requests, "
            f"{time.perf_counter() - started_at:.0f} s"
        )
