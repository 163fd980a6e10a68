"""Whole Dreams that a capable model wrote on invented workspaces, for replay."""

import json
import shutil
from importlib.resources import files
from itertools import islice
from pathlib import Path

from nanobot_dreamguard.demo.scripts import HISTORY
from nanobot_dreamguard.integration.dialect import READ_RANGE, READS_HISTORY, VERSION
from testbed.model import ScriptedReply

_LINES = Path(__file__).with_name("capable_dreams.jsonl").read_text(encoding="utf-8")
_LINES = _LINES.replace("{builtin_skills}", str(files("nanobot") / "skills"))
_CASES = map(json.loads, _LINES.splitlines())
#: Those that were recorded on this version of nanobot.
CAPABLE_DREAMS = {case["name"]: case for case in _CASES if case["nanobot"] == VERSION}


def replay_dreams(bot, case, **settings):
    """Run each Dream of `case` from a fresh workspace, and return the files and the cursor."""
    bot.reset(records=0)
    bot.configure_guard(**settings)
    shutil.rmtree(bot.workspace / "skills")
    for name in ("SOUL.md", "USER.md", "memory/MEMORY.md"):
        bot.write(name, (files("nanobot") / "templates" / name).read_text(encoding="utf-8"))
    for name, text in case["files"].items():
        bot.write(name, text)
    turns = iter(case["turns"])
    records = iter(case["records"])

    def replay_turns(dream):
        for turn in turns:
            if isinstance(turn, str):
                yield ScriptedReply(turn)
                return
            yield ScriptedReply(
                calls=tuple((tool, _fill_range(dream, args)) for tool, args in turn)
            )

    for batch_size in case.get("batches", [len(case["records"])]):
        bot.append_history(*islice(records, batch_size))
        bot.run_dream(replay_turns)
    return bot.read_memory_files(), bot.cursor


def _fill_range(dream, args):
    if args.get("path") != HISTORY or not READS_HISTORY:
        return args
    first, last = map(int, READ_RANGE.search(dream.prompt).groups())
    return {**args, "offset": first, "limit": last - first + 1}


def list_interventions(bot):
    ignored = ("armed", "finished", "evaluated", "pruned", "notice")
    return [event for event in bot.read_events() if not event["event"].endswith(ignored)]
