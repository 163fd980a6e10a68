import os

import pytest
from hypothesis import settings

from nanobot_dreamguard.integration.dialect import READS_HISTORY
from testbed.bot import Bot
from testbed.model import Model

reads_history = pytest.mark.skipif(not READS_HISTORY, reason="0.3.5 puts records in the prompt")

settings.register_profile("ours", deadline=None, max_examples=60, derandomize="CI" in os.environ)
settings.load_profile("ours")


@pytest.fixture
def new_bot(tmp_path):
    """A home of its own, whose gateway the test starts."""
    with Model() as model, Bot(tmp_path, model) as bot:
        yield bot


@pytest.fixture(scope="session")
def _shared(tmp_path_factory):
    with Model() as model, Bot(tmp_path_factory.mktemp("home"), model) as bot:
        bot.start()
        bot.send_dream()  # nanobot's first turn is slow, and some tests set short clocks
        yield bot


@pytest.fixture
def bot(_shared):
    """A running gateway with a fresh workspace and fresh guard state."""
    _shared.reset()
    _shared.clear_state()
    _shared.reconnect()
    start = len(_shared.log)
    yield _shared
    _shared.model.check()
    log = _shared.log[start:]
    assert "Traceback" not in log or "AbortError" in log  # 0.3.5 fails a job only by an exception
    assert "a fault of the guard" not in _shared.log[start:]


@pytest.fixture(scope="session")
def _scheduled(tmp_path_factory):
    with Model() as model, Bot(tmp_path_factory.mktemp("home"), model) as bot:
        bot.set_history([])
        bot.schedule_dream()
        bot.start()
        yield bot


@pytest.fixture
def scheduled_bot(_scheduled):
    """A running gateway that dreams every second, with no history yet."""
    bot = _scheduled
    bot.reset(records=0)
    bot.clear_state()
    yield bot
    bot.configure_guard(enabled=False)
    bot.set_history([])
    idle = bot.log.count("nothing to process")
    bot.wait_until(lambda: bot.log.count("nothing to process") > idle)
    bot.model.check()
