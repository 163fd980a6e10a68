"""Detect, hint, abort and log, through a real gateway."""

import json
import re
import threading
import time
from itertools import count, cycle

import pytest

from nanobot_dreamguard.demo.scripts import (
    FACT,
    HISTORY,
    MEMORY,
    append_text,
    call_tool,
    read_batch,
    read_file,
    save_facts,
    write_file,
)
from nanobot_dreamguard.events import Finished, Pruned
from testbed.bot import Bot
from testbed.model import Model, ScriptedReply, combine_calls, modify_reply
from testbed.scenarios import (
    BUSY_RUNAWAYS,
    HEALTHY,
    HINTABLE,
    LONG,
    MORE_RUNAWAYS,
    NOTES,
    RUNAWAYS,
    SKILL,
    alternate_two_reads,
    build_facts,
    build_history,
    build_marked_facts,
    edit_and_verify,
    replace_text,
    reply_after_reading,
    seed_scenario,
)
from tests.conftest import reads_history

FIRST_EIGHT = list(RUNAWAYS)[:8]


def run_concurrently(finished):
    return (finished["outcome"], finished["attempts"]) == ("completed", 1)


def list_sent_messages(conversations):
    """The requests, without the ids and clock times that differ between any two runs."""
    text = json.dumps([conversation.requests for conversation in conversations])
    return re.sub(r'"(id|tool_call_id)": "[^"]*"|\d\d:\d\d', "", text)


@pytest.mark.parametrize("name", RUNAWAYS | MORE_RUNAWAYS)
def test_a_runaway_is_hinted_once_then_aborted_and_undone(bot, name):
    script, cause = (RUNAWAYS | MORE_RUNAWAYS)[name]
    before = bot.read_memory_files()
    finished = bot.run_dream(script)
    first = bot.model.dreams[0]
    assert first.cost <= (10 if name in FIRST_EIGHT else 20 if name == "churn" else 15)
    assert json.dumps(first.requests[-1]).count("[dreamguard]") == 1
    assert [e["attempt"] for e in bot.read_events("warned")] == [1, 2]
    assert bot.read_events("aborted")[0]["cause"] == cause
    assert bot.read_events("aborted")[0]["turn"] == first.cost
    assert (finished["outcome"], bot.cursor, bot.read_memory_files()) == ("failed", 0, before)
    assert "did not complete" in bot.report
    assert cause in bot.report


def test_the_sixteen_main_runaways_cost_at_most_102_requests(bot):
    requests = 0
    for script, _ in RUNAWAYS.values():
        bot.reset()
        bot.configure_guard(maxFailedAttempts=1)
        assert bot.run_dream(script)["outcome"] == "failed"
        requests += bot.model.requests
    assert requests <= 102


@pytest.mark.parametrize("name", BUSY_RUNAWAYS)
def test_a_runaway_that_looks_like_work_costs_a_third_of_stocks_at_most(bot, name):
    bot.set_history(build_facts(6))
    before = bot.read_memory_files()
    assert bot.run_dream(BUSY_RUNAWAYS[name])["outcome"] == "failed"
    assert bot.model.requests <= 67
    assert (bot.read_memory_files(), bot.cursor) == (before, 0)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_sends_exactly_what_stock_sends(bot, name):
    script = HEALTHY[name]
    seed_scenario(bot, script)
    bot.trust_model()
    assert run_concurrently(bot.run_dream(script))
    guarded = list_sent_messages(bot.model.dreams), bot.read_memory_files(), bot.cursor
    bot.reset()
    bot.configure_guard(enabled=False)
    seed_scenario(bot, script)
    bot.run_dream(script)
    assert guarded == (
        list_sent_messages(bot.model.dreams),
        bot.read_memory_files(),
        len(build_history(script)),
    )
    assert {e["event"] for e in bot.read_events() if "run" in e} <= {Finished.name, Pruned.name}


@pytest.mark.parametrize("name", HINTABLE)
def test_a_run_with_failed_calls_is_never_aborted(bot, name):
    seed_scenario(bot, HINTABLE[name])
    assert run_concurrently(bot.run_dream(HINTABLE[name]))
    assert bot.cursor == 3


def test_a_model_that_heeds_the_hint_finishes(bot):
    def generate_replies(dream):
        while not dream.is_hinted:
            yield read_file(HISTORY)
        hint = dream.last[dream.last.index("[dreamguard]") :]
        assert HISTORY in hint and "apply_patch" in hint and "write_file" not in hint
        assert dream.requests[-1]["messages"][-1]["role"] == "tool"
        yield append_text(MEMORY, "- Heeded.\n")

    assert run_concurrently(bot.run_dream(generate_replies))
    assert bot.cursor == 3
    assert "Heeded" in bot.read(MEMORY)


@reads_history
def test_the_hint_points_at_history_that_is_still_unread(bot):
    bot.run_dream(lambda _: cycle([read_file(HISTORY, limit=1)]))
    assert '"offset": 2' in bot.model.dreams[0].last


def test_an_endless_reply_is_interrupted(bot):
    bot.configure_guard(stallMinutes=0.01, maxFailedAttempts=1)
    assert bot.run_dream(lambda _: [ScriptedReply(think=600)])["cause"] == "stalled_checkpoint"
    assert (bot.model.requests, bot.cursor) == (1, 0)


def test_slow_cycles_are_hinted_and_stall_before_the_turns_run_out(bot):
    bot.configure_guard(stallMinutes=0.07, maxFailedAttempts=1)
    finished = bot.run_dream(
        lambda _: [read_file(HISTORY), *[modify_reply(read_file(HISTORY), think=2.4)] * 9]
    )
    assert finished["cause"] == "stalled_checkpoint"
    assert bot.model.dreams[0].is_hinted


def test_a_slow_run_that_makes_progress_outlasts_the_stall_timeout(bot):
    def generate_replies(dream):
        yield from read_batch(dream)
        yield from (modify_reply(read_file(path), think=0.4) for path in NOTES[:8])

    bot.trust_model()
    bot.configure_guard(stallMinutes=0.03)
    assert run_concurrently(bot.run_dream(generate_replies))


def test_a_providers_retry_pauses_the_stall_clock_and_does_not_reset_it(bot):
    def generate_replies(dream):
        yield read_file(HISTORY)
        for _ in range(2):
            yield modify_reply(read_file(HISTORY), think=0.8)
            yield ScriptedReply("Slow down", status=429)

    bot.configure_guard(stallMinutes=1.2 / 60, maxFailedAttempts=1)
    assert bot.run_dream(generate_replies)["cause"] == "stalled_checkpoint"


def test_waiting_for_the_provider_is_not_a_stall(bot):
    def generate_replies(dream):
        yield read_file(MEMORY)
        yield ScriptedReply("Slow down", status=429, think=2)
        yield from save_facts(dream)

    bot.configure_guard(stallMinutes=0.02)
    assert run_concurrently(bot.run_dream(generate_replies))


@pytest.mark.parametrize(
    ("budget", "value"), [("maxTokens", 20_000), ("maxMinutes", 0.01), ("maxRunMinutes", 0.01)]
)
def test_a_budget_ends_an_attempt_that_is_making_progress(bot, budget, value):
    bot.configure_guard(maxFailedAttempts=1, **{budget: value})
    bot.run_dream(
        lambda _: (modify_reply(append_text(MEMORY, f"- {n}\n"), think=0.05) for n in count())
    )
    (aborted,) = bot.read_events("aborted")
    assert (aborted["cause"], aborted["budget"], bot.cursor) == ("budget", budget, 0)
    assert aborted["turn"] < 15


def test_max_tokens_holds_for_the_whole_run(bot):
    bot.configure_guard(maxTokens=45_000, rescuePreset="strong", maxFailedAttempts=9)
    finished = bot.run_dream(
        lambda dream: (modify_reply(r, tokens=5000) for r in alternate_two_reads(dream))
    )
    assert (finished["cause"], finished["attempts"], finished["tokens"]) == ("budget", 2, 45_000)


def test_dream_stops_at_its_budget_while_a_long_chat_finishes_beside_it(bot):
    dreaming, chatted = threading.Event(), threading.Event()

    def generate_dream_replies(_):
        dreaming.set()
        chatted.wait(60)
        yield from edit_and_verify()

    bot.configure_guard(maxIterations=10, maxFailedAttempts=1)
    bot.model.script = generate_dream_replies
    bot.model.chat_script = lambda _: [*[read_file(NOTES[0])] * 81, ScriptedReply("All done.")]
    bot.send("/dream")
    assert dreaming.wait(60)
    assert bot.open_chat().ask("Hello") == "All done."
    chatted.set()
    while not (report := bot.receive_message()).startswith("Dream "):
        pass
    assert "budget" in report
    chat = max(bot.model.chats, key=lambda chat: chat.cost)
    assert (bot.model.requests, chat.cost) == (10, 82)
    assert "dreamguard" not in json.dumps(chat.requests[-1])


def test_observe_mode_changes_nothing_and_failed_attempts_share_nanobots_cap(new_bot):
    new_bot.defaults["maxToolIterations"] = 12
    new_bot.configure_guard(mode="observe", maxTokens=10**9)
    new_bot.start()
    script = RUNAWAYS["flip-flop"][0]
    assert new_bot.run_dream(script)["mode"] == "observe"
    observed = (
        list_sent_messages(new_bot.model.dreams),
        new_bot.read_memory_files(),
        new_bot.report.partition("(")[2][:28],
    )
    assert [e["message"].rpartition("; ")[2] for e in new_bot.read_events("warned")] == [
        "would send it a hint",
        "would abort",
    ]
    assert not new_bot.read_events("aborted")
    new_bot.reset()
    new_bot.configure_guard(enabled=False)
    new_bot.run_dream(script)
    assert observed == (
        list_sent_messages(new_bot.model.dreams),
        new_bot.read_memory_files(),
        new_bot.report.partition("(")[2][:28],
    )

    for script in (BUSY_RUNAWAYS["new skills"], RUNAWAYS["churn"][0]):
        new_bot.reset()
        new_bot.configure_guard(maxFailedAttempts=9)
        assert new_bot.run_dream(script)["cause"] == "iteration_cap"
        assert new_bot.model.requests == 12


def test_observe_mode_lets_a_wipe_pass(bot):
    bot.configure_guard(mode="observe")
    bot.set_history(build_marked_facts(3))
    assert bot.run_dream(reply_after_reading(write_file("USER.md", "")))["outcome"] == "completed"
    assert "would refuse" in bot.read_events("warned")[0]["message"]
    assert (bot.read("USER.md"), bot.cursor) == ("", 3)
    assert not (bot.state_directory / "state.json").exists()


def test_observe_mode_lets_a_stall_and_a_bad_finish_reason_pass(bot):
    bot.configure_guard(mode="observe", stallMinutes=0.005)
    finished = bot.run_dream(lambda _: [modify_reply(write_file(HISTORY, ""), think=0.8)])
    assert (finished["outcome"], bot.cursor) == ("completed", 3)
    causes = [event["cause"] for event in bot.read_events("warned")]
    assert causes[0] == "stalled_checkpoint"
    assert causes[1] in ("unread", "refused")


def test_events_reach_the_log_and_the_file_without_anyones_text(bot):
    secret = "hunter2"
    bot.set_history([f"Fact 1: the password is {secret}."])
    bot.run_dream(
        lambda _: cycle(
            [
                combine_calls(
                    replace_text(MEMORY, secret, secret),
                    read_file(f"{secret}\n\x1b[2J"),
                    call_tool(secret, x=secret),
                )
            ]
        )
    )
    bot.run_dream(alternate_two_reads)
    aborted = bot.read_events("aborted")[2]
    assert aborted["path"] == SKILL
    assert {"v", "time", "run", "cause", "tool", "turn", "tokens", "seconds", "model"} < {*aborted}
    assert aborted["tokens"] == bot.model.dreams[2].tokens
    ours = [line for line in bot.log.splitlines() if " dreamguard." in line]
    assert any("dreamguard.aborted" in line and aborted["run"] in line for line in ours)
    stored = [
        path.read_text()
        for path in bot.state_directory.rglob("*.json*")
        if "diffs" not in path.parts
    ]
    assert secret not in "".join(ours + stored)


def test_guarding_goes_on_when_the_event_file_cannot_be_written(bot):
    (bot.state_directory / "events.jsonl").mkdir()
    bot.run_dream(alternate_two_reads)
    assert bot.model.requests == 11
    assert "cannot write the event file" in bot.log


def test_bad_settings_are_named_and_the_guard_stays_armed(bot):
    bot.defaults["dream"]["maxIterations"] = 3
    bot.configure_guard(stalMinutes=1, mode="enforced")
    del bot.defaults["dream"]["maxIterations"]
    assert bot.run_dream(alternate_two_reads)["cause"] == "cycle"
    assert [event["message"] for event in bot.read_events("error")] == [
        "channels.dreamguard.stalMinutes is not a setting; the nearest is stallMinutes",
        "channels.dreamguard.mode is ignored: input should be 'enforce' or 'observe'",
        "agents.defaults.dream.maxIterations has no effect there; "
        "it belongs at channels.dreamguard.maxIterations",
    ]


def test_without_a_section_the_guard_is_silent(new_bot):
    del new_bot.config["channels"]["dreamguard"]
    new_bot.save_config()
    new_bot.start()
    assert new_bot.run_dream(save_facts) is None
    assert new_bot.cursor == 3
    assert "dreamguard." not in new_bot.log


def test_an_incompatible_nanobot_gets_one_error_and_still_works(new_bot):
    new_bot.inject_code(
        "from nanobot.agent.hook import AgentHook\n"
        "async def renamed(self, *arguments): ...\n"
        "AgentHook.before_execute_tool = renamed"
    )
    new_bot.start()
    new_bot.run_dream(save_facts)
    (error,) = new_bot.read_events()
    assert "Dream is unguarded" in error["message"]
    assert "before_execute_tool" in error["message"]
    assert new_bot.cursor == 3
    assert (
        json.loads(new_bot.run_command("status", "--json").stdout)["nanobot"]["compatible"] is False
    )


BUGS = """
import nanobot_dreamguard.detection.loop_detector as detector
import nanobot_dreamguard.integration.patches.command_router as router
detector.ClassifiedTurn = router.parse_dream_command = None
"""


def test_a_bug_of_ours_fails_the_run_and_spares_chat(new_bot):
    new_bot.inject_code(BUGS)
    new_bot.configure_guard(watch=["chat"])
    new_bot.start()
    before = new_bot.read_memory_files()
    assert new_bot.run_dream(save_facts)["cause"] == "internal_error"
    assert (new_bot.cursor, new_bot.read_memory_files()) == (0, before)
    new_bot.model.chat_script = lambda _: [read_file(NOTES[0])] * 3
    for message in ("Hello", "/dream guard", "Hello again"):
        new_bot.send(message)
        assert new_bot.receive_message()
    assert [chat.cost for chat in new_bot.model.chats if "Hello" in chat.prompt] == [4, 4]
    assert new_bot.log.count("a fault of the guard in dispatch") == 1
    assert new_bot.log.count("a fault of the guard in a watched run") == 1


BUGS_IN_WRAPPERS = """
import nanobot_dreamguard.integration.patches as patches
patches.agent_loop.find_guard = patches.memory_store.find_guard = None
patches.command_router.find_guard = patches.agent_runner.build_job_hook = None
patches.git_store.CURRENT_DREAM = None
"""


def test_a_bug_in_each_wrapper_is_logged_once_and_nanobot_goes_on(new_bot):
    new_bot.inject_code(BUGS_IN_WRAPPERS)
    new_bot.start()
    for _ in range(2):
        new_bot.reset()
        time.sleep(1 - time.time() % 1)  # unguarded, 0.3.5 gives Dreams in one second one session
        new_bot.run_dream(save_facts)
        assert (new_bot.cursor, new_bot.report.startswith("Dream completed")) == (3, True)
        new_bot.send("Hello")
        assert new_bot.receive_message() == "Done."
    faults = re.findall(r"a fault of the guard in ([\w.]+):", new_bot.log)
    assert sorted(faults) == [
        "AgentRunner.run",
        "auto_commit",
        "build_dream_prompt",
        "dispatch",
        "process_direct",
        "set_last_dream_cursor",
    ]


class TestSmallWindow:
    @pytest.fixture(scope="class")
    @staticmethod
    def gateway(tmp_path_factory):
        with Model() as model, Bot(tmp_path_factory.mktemp("home"), model) as bot:
            bot.defaults.update(contextWindowTokens=32_000, maxTokens=2000)
            bot.save_config()
            bot.start()
            yield bot

    @pytest.fixture
    def small(self, gateway):
        gateway.reset()
        gateway.clear_state()
        gateway.trust_model()
        for path in NOTES:
            gateway.write(path, "".join(f"{path} line {n} {'x' * 80}\n" for n in range(150)))
        gateway.write(LONG, "".join(f"Line {n} {'y' * 90}\n" for n in range(900)))
        return gateway

    def test_no_record_is_passed_that_the_model_did_not_receive(self, small):
        small.set_history(fact.rjust(3000, "~") for fact in build_facts(20))
        for _ in range(3):
            small.run_dream(save_facts) if small.cursor < 20 else None
        assert FACT.findall(small.read(MEMORY)) == build_facts(20)

    @reads_history
    def test_summary_requests_are_counted(self, small):
        finished = small.run_dream(reply_after_reading(*map(read_file, NOTES[:7])))
        assert small.model.dreams[0].summaries
        assert (finished["requests"], finished["tokens"]) == (
            small.model.requests,
            small.model.tokens,
        )

    @reads_history
    def test_a_summary_that_the_provider_refuses_is_no_overflow(self, small):
        small.model.summary = ScriptedReply("Bad key", status=401)
        finished = small.run_dream(reply_after_reading(*map(read_file, NOTES[:7])))
        assert (finished["cause"], finished["attempts"]) == ("provider_error", 1)

    @reads_history
    def test_ids_that_restart_after_compaction_do_not_hide_a_read(self, small):
        def generate_replies(dream):
            yield from map(read_file, NOTES[:7])
            assert dream.summaries
            small.model.call_id = lambda: "first"
            yield from save_facts(dream)

        ids = iter(["first"])
        small.model.call_id = lambda: next(ids, None)
        assert run_concurrently(small.run_dream(generate_replies))

    @reads_history
    def test_rereading_what_was_summarised_away_gets_no_hint(self, small):
        def generate_replies(dream):
            yield from read_batch(dream)
            yield from map(read_file, NOTES[:7] * 2)
            yield append_text(MEMORY, "- New.\n")

        assert run_concurrently(small.run_dream(generate_replies))
        assert small.model.dreams[0].summaries
        assert not small.read_events("warned")

    @reads_history
    def test_read_compact_read_is_a_loop(self, small):
        small.run_dream(lambda _: cycle(map(read_file, NOTES[:3])))
        assert small.read_events("aborted")[0]["cause"] == "cycle"
        assert small.model.dreams[0].summaries
        assert small.model.dreams[0].cost <= 15

    @reads_history
    def test_repeating_a_read_that_is_never_sent_is_a_loop(self, small):
        small.run_dream(lambda _: cycle([read_file(LONG)]))
        assert small.read_events("aborted")[0]["cause"] == "error_streak"
        assert small.model.dreams[0].is_hinted
        assert small.model.dreams[0].cost <= 15

    @reads_history
    def test_paging_after_a_read_that_was_not_sent_is_progress(self, small):
        def generate_replies(dream):
            yield from read_batch(dream)
            yield read_file(LONG)
            assert "was not sent" in dream.last
            yield from (read_file(LONG, offset=n * 50 + 1, limit=50) for n in range(18))

        assert run_concurrently(small.run_dream(generate_replies))
        assert not small.read_events("warned")


def test_a_file_is_the_same_file_through_a_link(bot):
    (bot.workspace / "skills" / "link.md").symlink_to(bot.workspace / MEMORY)
    bot.run_dream(
        lambda _: cycle([append_text(MEMORY, "- Likes jazz.\n"), read_file("skills/link.md")])
    )
    assert bot.read_events("aborted")[0]["turn"] == 6


def test_the_heartbeat_is_untouched_beside_a_dream(new_bot):
    dreaming, beaten = threading.Event(), threading.Event()

    def generate_dream_replies(conversation):
        dreaming.set()
        beaten.wait(60)
        yield from alternate_two_reads(conversation)

    def generate_heartbeat_replies(conversation):
        dreaming.wait(60)
        yield from [read_file(NOTES[0])] * 12
        if "dreamguard" not in json.dumps(conversation.requests[-1]):
            beaten.set()

    new_bot.config["gateway"]["heartbeat"] = {"enabled": True, "intervalS": 1}
    new_bot.write("HEARTBEAT.md", "# Heartbeat\n\n## Active Tasks\n\n- Check the notes.\n")
    new_bot.save_config()
    new_bot.model.chat_script = generate_heartbeat_replies
    new_bot.start()
    assert new_bot.run_dream(generate_dream_replies)["cause"] == "cycle"
    assert beaten.is_set()
    beats = len(new_bot.model.chats)
    new_bot.wait_until(lambda: len(new_bot.model.chats) > beats + 1)
    assert "Fact 1" not in json.dumps([chat.requests for chat in new_bot.model.chats])
