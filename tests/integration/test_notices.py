"""Notices arrive with no set-up and only where they belong, and `status` gives true advice."""

import json

from nanobot_dreamguard.demo.scripts import read_file, save_facts
from testbed.jobs import RUNAWAY_JOBS, TASK, schedule_job, spawn_subagent
from testbed.model import ScriptedReply
from testbed.scenarios import NOTES, alternate_two_reads

BAD_KEY = ScriptedReply("No", status=401)


def test_the_latest_chat_gets_a_notice_that_is_recorded_and_kept_from_the_model(bot):
    chat = bot.open_chat()
    chat.ask("Hello")
    assert chat.key in json.loads(bot.run_cli("enable", "--json").stdout)["recent_chats"][0]
    messages = [chat.ask("/dream guard test"), chat.receive_message()]
    assert "dreamguard: This is a test notice." in messages
    stored = b"".join(
        path.read_bytes() for path in bot.config_path.parent.glob("sessions/*/*") if path.is_file()
    )
    assert b"This is a test notice." in stored
    assert "test notice" not in chat.get_prompt_for("Hello again")


def test_a_guest_sees_no_names(bot):
    owner = bot.open_chat()
    schedule_job(bot, owner, RUNAWAY_JOBS["same read"])
    owner.receive_message()
    for _ in range(2):
        bot.run_dream(alternate_two_reads)
    guest = bot.open_chat()
    text = guest.ask("/dream guard")
    assert "A cron job was stopped" in text
    assert [name for name in ("Ticker", "weak", str(bot.home), owner.key) if name in text] == []
    owner.drain_messages()
    assert "Ticker" in owner.ask("/dream guard")
    assert bot.run_cli("enable", "--notify", guest.key).returncode == 0
    assert "Ticker" in guest.ask("/dream guard")


def test_a_job_that_always_fails_is_a_finding_with_one_notice(new_bot):
    new_bot.start()
    chat = new_bot.open_chat()
    schedule_job(new_bot, chat, lambda _: [ScriptedReply("Pay", status=402)], interval_seconds=1)
    while not (text := chat.receive_message()).startswith("dreamguard:"):
        pass
    assert '"Ticker" has failed 3 times in a row' in text
    new_bot.wait_until(lambda: new_bot.get_status()[1]["failing_jobs"][0]["in_a_row"] > 3)
    exit_code, status = new_bot.get_status()
    assert (exit_code, "HTTP 402, empty balance" in status["reason"]) == (1, True)
    assert len(new_bot.read_events("notice")) == 1


def test_check_fails_while_a_runaway_goes_unstopped(bot):
    exit_codes = []

    def loop_and_check(conversation):
        if not conversation.prompt.startswith("Subtask"):
            if "[Subagent" not in conversation.prompt:
                yield spawn_subagent("Subtask")
            return
        yield from [read_file(NOTES[0])] * 21
        exit_codes.append(bot.run_command("status", "--check").returncode)

    bot.model.chat_script = loop_and_check
    bot.open_chat().ask("Delegate")
    bot.wait_until(
        lambda: any("[Subagent" in conversation.prompt for conversation in bot.model.chats)
    )
    assert (exit_codes, bot.run_cli("status", "--check").returncode) == ([1], 0)


def test_an_outage_after_the_circuit_opened_gets_its_own_notice_and_count(bot):
    for script in [alternate_two_reads] * 2 + [lambda _: [BAD_KEY]] * 3:
        bot.run_dream(script)
    resting, outage = (event["message"] for event in bot.read_events("notice"))
    assert "The last 3 runs failed" in outage and "HTTP 401, bad key" in outage
    assert bot.get_status()[1]["problems"] == [outage, resting]
    held = bot.read_events("cursor_held")[-1]
    assert (held["status_code"], held["error_kind"]) == (401, "bad_key")


def test_failures_after_a_change_of_model_name_the_model_that_worked(bot):
    bot.run_dream(save_facts)
    bot.edit_state(lambda state: state["own"].update(name="earlier"))
    bot.append_history("- [durable] More.")
    bot.run_dream(alternate_two_reads)
    assert "began with the change to weak; earlier worked" in bot.get_status()[1]["reason"]


def test_advice_names_only_a_preset_that_exists(bot):
    bot.configure_guard(rescuePreset="missing")
    bot.run_dream(alternate_two_reads)
    assert "try --preset strong" in bot.get_status()[1]["next_step"]


def test_times_are_in_nanobots_time_zone(new_bot):
    new_bot.defaults["timezone"] = "Asia/Tokyo"
    new_bot.save_config()
    new_bot.start()
    assert " JST dreamguard.armed" in new_bot.run_cli("events").stdout


EXPORT_SPANS = """
import pathlib
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

class Exporter(InMemorySpanExporter):
    def export(self, spans):
        result = super().export(spans)
        text = ",".join(span.to_json() for span in self.get_finished_spans())
        (pathlib.Path.home() / "spans.json").write_text(f"[{text}]")
        return result

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(Exporter()))
trace.set_tracer_provider(provider)
"""


def test_each_run_has_one_span_with_usage_and_events_and_no_text(new_bot):
    new_bot.inject_code(EXPORT_SPANS)
    new_bot.start()
    finished = new_bot.run_dream(alternate_two_reads)
    chat = new_bot.open_chat()
    schedule_job(new_bot, chat, RUNAWAY_JOBS["same read"])
    chat.receive_message()
    path = new_bot.home / "spans.json"
    new_bot.wait_until(lambda: "invoke_agent cron" in path.read_text())
    dream, job = json.loads(path.read_text())
    assert dream["attributes"]["gen_ai.usage.input_tokens"] == finished["tokens"]
    assert [event["name"] for event in job["events"]] == [
        "dreamguard.warned",
        "dreamguard.aborted",
        "dreamguard.looped",
    ]
    assert [text for text in ("Ticker", TASK, "Fact 1") if text in path.read_text()] == []
