"""The circuit breaker keeps records pending until a model can process them."""

import json

import pytest

from nanobot_dreamguard.demo.scripts import (
    FACT,
    MEMORY,
    append_text,
    read_batch,
    save_facts,
)
from nanobot_dreamguard.integration.dialect import READS_HISTORY
from testbed.model import ScriptedReply
from testbed.scenarios import (
    INCAPABLE,
    SHORT_MEMORY,
    alternate_two_reads,
    build_facts,
    build_marked_facts,
)
from tests.conftest import reads_history
from tests.integration.test_commands import parse_json_output

TALKS = INCAPABLE["reads, then talks"]


@pytest.mark.parametrize("name", [name for name in INCAPABLE if name != "saves a part"])
def test_a_model_that_cannot_do_dream_is_paused_until_a_model_works(bot, name):
    chat = bot.open_chat()
    bot.distrust_model()
    bot.model.without_tools = ScriptedReply("OK")
    for count in (1, 2, 3):
        bot.set_history(build_marked_facts(count), session_key=chat.key)
        bot.run_dream(INCAPABLE[name])
    assert (bot.cursor, bot.read(MEMORY), bot.get_status()[1]["resting"]) == (0, SHORT_MEMORY, True)

    assert bot.run_dream(save_facts)["outcome"] == "completed"
    assert FACT.findall(bot.read(MEMORY)) == build_facts(3)


def test_a_looping_model_costs_under_30_requests_and_then_the_backlog_drains_by_itself(
    scheduled_bot,
):
    scheduled_bot.model.script = alternate_two_reads
    scheduled_bot.append_history(*build_marked_facts(3))
    scheduled_bot.wait_until(lambda: len(scheduled_bot.read_events("finished")) >= 3)
    outcomes = [event["outcome"] for event in scheduled_bot.read_events("finished")[:3]]
    assert (outcomes, scheduled_bot.model.requests) == (["failed", "failed", "waiting"], 27)
    code, status = scheduled_bot.get_status()
    assert (code, status["verdict"], status["waiting"]["records"]) == (1, "failing", 3)
    assert (
        "3 record(s), since 2027-01-02, because the model is resting"
        in scheduled_bot.run_cli("status").stdout
    )

    scheduled_bot.model.script = save_facts
    scheduled_bot.configure_guard(stallMinutes=20)
    scheduled_bot.wait_until(lambda: len(scheduled_bot.read_events("notice")) == 2)
    resting, recovered = (event["message"] for event in scheduled_bot.read_events("notice"))
    assert "is resting" in resting and "recovered" in recovered
    assert (FACT.findall(scheduled_bot.read(MEMORY)), scheduled_bot.get_status()[0]) == (
        build_facts(3),
        0,
    )


def test_waiting_lists_the_pending_facts_as_text(bot):
    bot.set_history([*build_marked_facts(2), "- [permanent] Has \x1b[2Jinsomnia."])
    assert r"Has \x1b[2Jinsomnia." in bot.run_cli("waiting").stdout
    assert [
        row["cursor"] for row in parse_json_output(bot.run_cli("waiting", "ITEMS", "2", "--json"))
    ] == [2]


def test_one_record_that_defeats_a_model_is_skipped_and_can_be_requeued(bot):
    def generate_replies(dream):
        facts = yield from read_batch(dream)
        if build_facts(1)[0] in facts:
            yield ScriptedReply("Flagged by our safety system", status=400)
        yield append_text(MEMORY, "".join(f"- {fact}\n" for fact in facts))

    bot.set_history(build_marked_facts(6))
    bot.model.without_tools = ScriptedReply("OK")
    assert [bot.run_dream(generate_replies)["outcome"] for _ in range(2)] == ["failed", "completed"]
    assert (FACT.findall(bot.read(MEMORY)), bot.get_status()[0]) == (build_facts(6)[1:], 0)
    assert json.loads(bot.run_cli("requeue", "-y", "--json").stdout) == {"facts": 0, "records": 1}
    bot.run_dream(save_facts)
    assert sorted(FACT.findall(bot.read(MEMORY))) == build_facts(6)


@pytest.mark.parametrize(
    "failure",
    [
        ScriptedReply("No", status=401),
        ScriptedReply("Your credit balance is low", status=400),
        ScriptedReply("Nein", status=400),
    ],
)
def test_an_outage_opens_no_circuit(bot, failure):
    bot.model.without_tools = failure
    assert {bot.run_dream(lambda _: [failure])["cause"] for _ in range(3)} == {"provider_error"}
    assert (bot.cursor, bot.get_status()[1]["resting"]) == (0, False)


def test_the_rescue_preset_is_asked_when_an_unknown_model_saves_nothing(bot):
    bot.distrust_model()
    bot.configure_guard(rescuePreset="strong")
    bot.run_dream(lambda dream: save_facts(dream) if dream.model == "strong" else TALKS(dream))
    assert bot.read_events("cursor_held")[0]["cause"] == "nothing_saved"
    assert FACT.findall(bot.read(MEMORY)) == build_facts(3)


@reads_history
def test_a_model_that_ignores_the_history_file_is_given_the_records_from_then_on(bot):
    bot.distrust_model()
    requests = [bot.run_dream(INCAPABLE["talks only"])["requests"] for _ in range(2)]
    assert requests == [1 + READS_HISTORY, 1]


_COUNT_ALIVE = """
import gc
from nanobot.agent.memory import MemoryStore
gc.disable()
compact = MemoryStore.compact_history

def count_and_compact(self):
    from nanobot_dreamguard.worker import _WORKER
    _WORKER.submit(int).result()  # it holds its last job for a moment after it has answered
    names = [type(one).__name__ for one in gc.get_objects()]
    print("alive:", names.count("DreamRun") + names.count("Attempt"), flush=True)
    return compact(self)

MemoryStore.compact_history = count_and_compact
"""


def test_a_finished_run_frees_its_records_without_the_garbage_collector(new_bot):
    new_bot.inject_code(_COUNT_ALIVE)
    new_bot.start()
    new_bot.run_dream(TALKS)
    new_bot.run_dream(save_facts)
    new_bot.wait_until(lambda: new_bot.log.count("alive:") == 2)
    assert new_bot.log.count("alive: 0") == 2
