"""Hermes's tool guardrails with their unattended defaults, run from a wheel that the reader gives.

Only its two pure detector modules are loaded, and nothing is installed.
"""

import json
import sys
from contextlib import suppress
from functools import cache
from types import ModuleType
from zipfile import ZipFile


@cache
def _load_module(wheel):
    sys.modules["utils"] = ModuleType("utils")
    sys.modules["utils"].safe_json_loads = _parse_json_or_default
    with ZipFile(wheel) as archive:
        for name in ("agent.tool_result_classification", "agent.tool_guardrails"):
            module = sys.modules[name] = ModuleType(name)
            exec(archive.read(name.replace(".", "/") + ".py"), vars(module))
    return module


def _parse_json_or_default(text, default=None):
    with suppress(ValueError, TypeError):
        return json.loads(text)
    return default


def find_stop(wheel, turns):
    """Return the 1-based turn and call at which Hermes halts, or None."""
    hermes = _load_module(wheel)
    config = hermes.ToolCallGuardrailConfig.from_mapping({}, platform="cron")
    guard = hermes.ToolCallGuardrailController(config)
    call_count = 0
    for turn, calls in enumerate(turns, 1):
        for call in calls:
            call_count += 1
            tool = {"apply_patch": "patch", "edit_file": "patch"}.get(call.tool, call.tool)
            if not guard.before_call(tool, call.args).should_halt:
                guard.after_call(tool, call.args, call.result, failed=call.error)
                guard.observe_call(tool, call.args, call.result, failed=call.error)
            if guard.halt_decision:
                return turn, call_count
    return None
