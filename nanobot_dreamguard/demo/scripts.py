"""Dream's tool calls as replies, and the scripts that the demo plays."""

import re
from collections.abc import Generator, Iterator

from nanobot_dreamguard.demo.model import Conversation, Reply

HISTORY = "memory/history.jsonl"
MEMORY = "memory/MEMORY.md"
FACT = re.compile(r"Fact \d+: [^.]*\.")


def call_tool(tool: str, **args: object) -> Reply:
    return Reply(calls=((tool, args),))


def read_file(path: str, **args: object) -> Reply:
    return call_tool("read_file", path=path, **args)


def write_file(path: str, content: str) -> Reply:
    return call_tool("write_file", path=path, content=content)


def append_text(path: str, text: str) -> Reply:
    return call_tool("apply_patch", edits=[{"path": path, "action": "add", "new_text": text}])


def read_batch(dream: Conversation) -> Generator[Reply, None, list[str]]:
    """Read the records that the prompt points to, if it does not hold them. Returns their facts."""
    facts = FACT.findall(dream.prompt)
    if lines := re.search(r"Read lines (\d+)-(\d+)", dream.prompt):
        line, last = map(int, lines.groups())
        while line <= last:
            yield read_file(HISTORY, offset=line, limit=last - line + 1)
            facts += FACT.findall(dream.last)
            more = re.search(r"Use offset=(\d+)", dream.last)
            line = int(more[1]) if more else last + 1
    return facts


def save_facts(dream: Conversation) -> Iterator[Reply]:
    """Reads its records, saves their facts, and checks the result."""
    if facts := (yield from read_batch(dream)):
        yield append_text(MEMORY, "".join(f"- {fact}\n" for fact in facts))
        yield read_file(MEMORY)


def alternate_reads(_dream: Conversation) -> Iterator[Reply]:
    """Alternates between the history and the memory, for ever."""
    while True:
        yield read_file(HISTORY)
        yield read_file(MEMORY)


def wipe_then_loop(dream: Conversation) -> Iterator[Reply]:
    yield write_file(MEMORY, "# Memory\n")
    yield append_text(MEMORY, "- (Work in progress.)\n")
    yield from alternate_reads(dream)
