"""The demo: a bad model without the guard, with it, and with a second model to fall back on."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from textwrap import fill
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from nanobot_dreamguard.demo.gateway import Gateway
from nanobot_dreamguard.demo.model import Conversation, Reply, ScriptedModel
from nanobot_dreamguard.demo.scripts import FACT, MEMORY, save_facts, wipe_then_loop
from nanobot_dreamguard.history.records import CURSOR, read_cursor

_NOTES = tuple(f"- Note {number}: something that is worth keeping." for number in range(1, 7))
_FACTS = (
    "- [permanent] Fact 1: the user is allergic to sesame.",
    "- [correction] Fact 2: the billing service runs on PostgreSQL 16.",
    "- [permanent] Fact 3: the user wants metric units.",
)


class _Scenario(NamedTuple):
    name: str
    description: str
    settings: dict[str, object]


_SCENARIOS = (
    _Scenario("Stock", "The model wipes MEMORY.md, then loops.", {"enabled": False}),
    _Scenario("Guarded", "The same model, with the guard.", {}),
    _Scenario(
        "Rescued", "With rescuePreset, a second model takes over.", {"rescuePreset": "strong"}
    ),
)


def _select_script(conversation: Conversation) -> Iterator[Reply]:
    return (
        save_facts(conversation) if conversation.model == "strong" else wipe_then_loop(conversation)
    )


def run_demo(console: Console) -> list[dict[str, object]]:
    """Run the three scenarios, and return the cost and the result of each."""
    results = {}
    with (
        tempfile.TemporaryDirectory(prefix="dreamguard-", ignore_cleanup_errors=True) as home,
        ScriptedModel(_select_script) as model,
        Gateway(Path(home), model.url) as gateway,
    ):
        gateway.set_history(_FACTS)
        console.print("Starting a real nanobot gateway in a scratch home, with a scripted model.")
        gateway.start()
        for number, scenario in enumerate(_SCENARIOS, 1):
            console.print(f"\n{number}. {scenario.name}. {scenario.description}", style="bold")
            _reset_workspace(gateway, scenario)
            model.dreams.clear()
            results[scenario.name] = _run_scenario(console, gateway, model)
    table = Table("", *results, caption="Scripted model; 4 bytes a token")
    for key in results["Stock"]:
        cells = (f"{figures[key]:,}" for figures in results.values())
        table.add_row(key.replace("_", " ").capitalize(), *cells)
    for column in table.columns[1:]:
        column.justify = "right"
    console.print("", table)
    return [{"act": name.lower(), **figures} for name, figures in results.items()]


def _reset_workspace(gateway: Gateway, scenario: _Scenario) -> None:
    gateway.configure_guard(**scenario.settings)
    gateway.write(MEMORY, "\n".join(["# Memory", "", *_NOTES, ""]))
    gateway.write(str(CURSOR), "0")
    for path in gateway.home.glob(".nanobot/dreamguard/*/state.json"):
        path.unlink()


def _run_scenario(console: Console, gateway: Gateway, model: ScriptedModel) -> dict[str, int]:
    """One Dream, with each kind of event that it logs."""
    event_count = len(gateway.read_events())
    with console.status("Dreaming"):
        report = gateway.send_dream()
    seen_events = {"dreamguard.armed"}
    for event in gateway.read_events()[event_count:]:
        if event["event"] not in seen_events:
            _print_indented(console, f"{event['event']}: {event['message']}", "yellow")
        seen_events.add(event["event"])
    _print_indented(console, f"nanobot: {report}")
    memory = gateway.read(MEMORY)
    return {
        "requests": model.requests,
        "tokens": sum(dream.tokens for dream in model.dreams),
        "notes_erased": sum(note not in memory for note in _NOTES),
        "facts_saved": len(FACT.findall(memory)),
        "records_pending": len(_FACTS) - read_cursor(gateway.workspace),
    }


def _print_indented(console: Console, text: str, style: str | None = None) -> None:
    console.print(fill(text, 80, initial_indent="  ", subsequent_indent="    "), style=style)
