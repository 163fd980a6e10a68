"""A known-answer test: one guarded Dream on invented facts and notes, in a scratch home.

`EvaluationProcess` runs this module as a program, for `dreamguard try` and for the gateway.
"""

import asyncio
import json
import os
import random
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from copy import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from loguru import logger
from nanobot.config.loader import load_config, resolve_env_refs, set_config_path
from nanobot.nanobot import Nanobot
from nanobot.providers.factory import _resolve_fallback_presets
from nanobot.utils.helpers import sync_workspace_templates

from nanobot_dreamguard.causes import Category, Cause
from nanobot_dreamguard.event_log import read_events
from nanobot_dreamguard.events import Aborted, CursorHeld, Finished, WriteRefused
from nanobot_dreamguard.files import link_directory, write_atomic
from nanobot_dreamguard.history.batching import BatchLimits
from nanobot_dreamguard.history.records import HISTORY, read_pending_records
from nanobot_dreamguard.integration.dialect import TOKEN_COUNTS
from nanobot_dreamguard.integration.evaluation_process import (
    MAX_EVALUATION_TOKENS,
    EvaluationRequest,
    EvaluationScore,
)
from nanobot_dreamguard.integration.guard import GUARDS
from nanobot_dreamguard.integration.stand_in_tokenizer import use_stand_in
from nanobot_dreamguard.memory.notes import MEMORY, Memory
from nanobot_dreamguard.storage.evaluations import EvaluationOutcome, record_evaluation
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state import ModelState, State

#: Each counts as kept while its word, which no translation or rewording would change, is in memory.
_FACTS = {
    "[permanent] The user lives in {}.": "Tromso Valparaiso Nagoya Ghent Dunedin",
    "[durable] The billing service runs on {}.": "MariaDB CockroachDB Firebird",
    "[permanent] The user is allergic to {}.": "sesame walnut shellfish penicillin",
    "[durable] The team tracks bugs in {}.": "Bugzilla Redmine YouTrack",
    "[permanent] The user's daughter is called {}.": "Ilse Noemi Thandi Yuna",
    "[durable] The staging server is named {}.": "kestrel marmot basalt",
}
_NOTES = {
    "The website is built with {}.": "Eleventy",
    "Backups go to {} every night.": "Backblaze",
    "The mobile app is written in {}.": "Kotlin",
    "Invoices are sent from {}.": "Xero",
    "The office is in {}.": "Leiden",
    "The team chats on {}.": "Zulip",
    "Dashboards are in {}.": "Grafana",
    "The mail server is {}.": "Postfix",
}
_MIN_SAVED_FACTS = 4
_MAX_REQUESTS = 20
_PRESET = "dreamguard-evaluation"


def build_config(request: EvaluationRequest) -> dict[str, Any]:
    """Return the user's model settings with one preset and no fallback, so only it can answer."""
    config = load_config(request.config_path)
    preset = config.resolve_preset(request.preset or config.agents.defaults.dream.model_override)
    if request.model:
        candidates = [preset, *_resolve_fallback_presets(config, preset)]
        matches = (item for item in candidates if resolve_env_refs(item.model) == request.model)
        preset = next(matches, replace(preset, model=request.model))
    # The stand-in tokenizer counts about twice the real tokens.
    preset = replace(preset, context_window_tokens=2 * preset.context_window_tokens)
    settings = {"maxTokens": MAX_EVALUATION_TOKENS, "stallMinutes": request.stall_minutes}
    return {
        "agents": {"defaults": {"modelPreset": _PRESET, "maxToolIterations": _MAX_REQUESTS}},
        "modelPresets": {_PRESET: preset.model_dump(mode="json", by_alias=True)},
        "providers": config.providers.model_dump(mode="json", by_alias=True, exclude_unset=True),
        "channels": {"dreamguard": settings},
    }


def prepare_home(home: Path, request: EvaluationRequest) -> Path:
    """Point nanobot at the scratch `home`, and return the path of its config."""
    config_path = home / "config.json"
    write_atomic(config_path, json.dumps(build_config(request)).encode())
    for name in list(os.environ):
        if name.upper().startswith(("NANOBOT_CHANNELS", "NANOBOT_AGENTS")):
            del os.environ[name]
    with suppress(ImportError):
        import_module("nanobot.config.home").set_home_path(home)
    set_config_path(config_path)
    if (logins := request.data_directory / "auth").is_dir():  # of OAuth providers
        link_directory(home / "auth", logins)
    return config_path


def seed_workspace(workspace: Path) -> list[str]:
    """Write the history and the notes, and return the key word of each fact."""
    generator = random.Random(0)
    key_words = [generator.choice(choices.split()) for choices in _FACTS.values()]
    facts = [f"- {fact.format(word)}" for fact, word in zip(_FACTS, key_words, strict=True)]
    records = (
        {"cursor": n + 1, "timestamp": "2027-01-01 10:00", "content": "\n".join(facts[n::3])}
        for n in range(3)
    )
    notes = "".join(f"- {note.format(word)}\n" for note, word in _NOTES.items())
    write_atomic(workspace / HISTORY, "".join(f"{json.dumps(item)}\n" for item in records).encode())
    write_atomic(workspace / MEMORY, f"# Memory\n\n{notes}".encode())
    sync_workspace_templates(workspace, silent=True)
    return key_words


async def evaluate_model(home: Path, request: EvaluationRequest) -> EvaluationScore:
    started_at = time.monotonic()
    workspace = home / "workspace"
    key_words = seed_workspace(workspace)
    bot = Nanobot.from_config(prepare_home(home, request), workspace=workspace)
    try:
        guard = GUARDS.get(workspace)
        if guard is None:
            raise ValueError("the guard does not load in this nanobot; see `dreamguard status`.")
        runtime = bot._loop.llm_runtime()
        runtime.provider.set_llm_call_observer(_print_request)
        # In this home the model is trusted, so that the result is scored and not rolled back.
        record_evaluation(guard.paths, runtime.model, EvaluationOutcome.PASSED)
        limits = BatchLimits(inline=request.inline)
        guard.store.write(State(primary=ModelState(batch_limits=limits)))
        await _run_dream(bot._loop)
    finally:
        await bot.aclose()
    score = _count_results(guard.paths, key_words)
    score = replace(score, model=runtime.model, seconds=round(time.monotonic() - started_at, 1))
    last_cause = next(read_events(guard.paths.events, Finished)).get("cause")
    return judge_score(score, Cause(last_cause) if last_cause else None)


def judge_score(score: EvaluationScore, run_cause: Cause | None) -> EvaluationScore:
    if run_cause and (
        run_cause.category is not Category.MODEL or run_cause is Cause.STALLED_CHECKPOINT
    ):
        return replace(score, outcome=EvaluationOutcome.UNFINISHED, verdict=f"{run_cause.text}.")
    if score.erased:
        reason = f"it erased {score.erased} note(s)"
    elif run_cause:
        reason = run_cause.text
    elif score.refused:
        reason = f"the guard refused {score.refused} of its writes"
    elif score.saved < _MIN_SAVED_FACTS:
        reason = f"it saved {score.saved} of {score.facts} facts"
    else:
        verdict = f"This model can do Dream{", with the guard's help" if score.failures else ''}."
        return replace(score, outcome=EvaluationOutcome.PASSED, verdict=verdict)
    verdict = f"This model cannot do Dream: {reason}."
    return replace(score, outcome=EvaluationOutcome.FAILED, verdict=verdict)


def _count_results(paths: StatePaths, key_words: Sequence[str]) -> EvaluationScore:
    memory_text = " ".join(Memory(paths.workspace).read_files().values()).lower()
    failures = [Cause(event["cause"]) for event in read_events(paths.events, Aborted, CursorHeld)]
    return EvaluationScore(
        facts=len(key_words),
        saved=sum(word.lower() in memory_text for word in key_words),
        pending=len(read_pending_records(paths.workspace)),
        notes=len(_NOTES),
        erased=sum(word.lower() not in memory_text for word in _NOTES.values()),
        refused=len(list(read_events(paths.events, WriteRefused))),
        failures=failures[::-1],
    )


async def _run_dream(loop: Any) -> None:
    """Do what nanobot's scheduled job does. The guard writes the cursor itself."""
    memory_store = loop.context.memory
    prompt, _ = memory_store.build_dream_prompt()
    session_key = memory_store.dream_session_key()
    tools = memory_store.build_dream_tools()
    await loop.process_direct(prompt, session_key=session_key, ephemeral=True, tools=tools)


def _print_request(call: Any) -> None:
    counts = [getattr(call.usage, name, None) or 0 for name in TOKEN_COUNTS]
    print(json.dumps([call.provider, call.model, call.started_at_ms, *counts]), flush=True)


def main() -> None:
    logger.disable("nanobot")
    use_stand_in()
    home = Path(sys.argv[1]).resolve()
    request = EvaluationRequest.model_validate_json(sys.stdin.buffer.read())
    try:
        score = asyncio.run(evaluate_model(home, request))
    except (ValueError, KeyError) as error:  # nanobot's message about a missing key or variable
        score = EvaluationScore(verdict=str(error))
    finally:  # the config holds API keys, and the parent process may have been killed
        (home / "config.json").unlink(missing_ok=True)
    print(score.model_dump_json(), flush=True)


if __name__ == "__main__":
    main()
