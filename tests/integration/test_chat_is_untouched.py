"""A chat that is not in `watch` sends stock's requests, whatever state Dream is in."""

import json
import re

import pytest

from nanobot_dreamguard.demo.scripts import HISTORY, MEMORY, append_text, read_file
from testbed.scenarios import NOTES, alternate_two_reads, build_marked_facts


def record_chat_requests(bot):
    """Hold two turns in a new chat, and return its requests without ids and times."""
    chat = bot.open_chat()
    bot.set_history(build_marked_facts(3), session_key=chat.key)
    bot.model.raw_requests.clear()
    for text in ("First", "Second"):
        chat.ask(text)
    text = json.dumps([request for request in bot.model.raw_requests if request.get("tools")])
    text = text.replace(chat.key.partition(":")[2], "")
    return re.sub(r'"(\w*id|signature|prompt_cache_key)": "[^"]*"|\d\d:\d\d', "", text)


@pytest.mark.parametrize("wire", ["chat", "messages", "responses"])
def test_chat_sends_stock_requests_while_records_wait(new_bot, wire):
    if wire != "chat":
        new_bot.use_wire_format(wire)
    new_bot.start()
    for _ in range(2):
        new_bot.run_dream(alternate_two_reads)
    assert new_bot.get_status()[1]["resting"]
    new_bot.model.chat_script = lambda _: [read_file(NOTES[0])]
    new_bot.model.binds_thinking = wire == "messages"
    guarded_requests = record_chat_requests(new_bot)
    new_bot.configure_guard(enabled=False)
    assert guarded_requests == record_chat_requests(new_bot)
    assert bool(new_bot.model.verified_signatures) is (wire == "messages")


def test_a_hint_does_not_invalidate_thinking_blocks(new_bot):
    def heed_hint(conversation):
        while not conversation.is_hinted:
            yield read_file(HISTORY)
        yield append_text("skills/notes/log.md", "- Heeded.\n")
        yield read_file(MEMORY)

    new_bot.use_wire_format("messages")
    new_bot.configure_guard(watch=["chat"])
    new_bot.start()
    new_bot.model.binds_thinking = True
    assert new_bot.run_dream(heed_hint)["outcome"] == "completed"
    new_bot.model.chat_script = heed_hint
    chat = new_bot.open_chat()
    assert [chat.ask("First"), chat.ask("Second")] == ["Done."] * 2
    assert len(new_bot.read_events("warned")) == 3
    assert new_bot.model.verified_signatures
