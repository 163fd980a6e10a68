"""Scratch gateways, timing and targets."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from testbed.bot import Bot
from testbed.model import Model

# Both kinds of gateway import the loader at the same point, so that their start-ups compare.
_IMPORT_LOADER = "import nanobot.agent.tools.loader as loader\n"
_HIDE_PLUGINS = "loader.entry_points = lambda group: []\n"


@contextmanager
def create_gateway(*, is_stock=False, code=""):
    """Yield a gateway that has not started. A stock one never loads the plugin."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Model() as model,
        Bot(Path(directory), model) as bot,
    ):
        model.has_tokenizer = False  # its time would dilute the guard's overhead
        bot.inject_code(_IMPORT_LOADER + (_HIDE_PLUGINS if is_stock else "") + code)
        yield bot


def measure_seconds(function, *args):
    started_at = time.perf_counter()
    function(*args)
    return time.perf_counter() - started_at


def format_target(value, limit, *, is_minimum=False):
    is_met = value >= limit if is_minimum else value <= limit
    return f"(target {'>=' if is_minimum else '<='} {limit}: {'met' if is_met else 'MISSED'})"
