"""Runs Dream on a real model, stock and guarded, on two batches of ten invented facts."""

import argparse
import shutil
import tempfile
from contextlib import ExitStack
from itertools import batched
from pathlib import Path

from benchmarks.relay import FORMATS, Relay
from nanobot_dreamguard.demo.scripts import HISTORY, MEMORY
from nanobot_dreamguard.integration import dialect
from testbed.bot import Bot

#: A mark, a fact, and the key word by which the fact is found in memory.
FACTS = [
    ("permanent", "The user is allergic to {}.", "sesame"),
    ("permanent", "The user lives in {}.", "Tromso"),
    ("permanent", "The user's daughter is called {}.", "Noemi"),
    ("durable", "The billing service runs on {}.", "Firebird"),
    ("durable", "The team tracks bugs in {}.", "Redmine"),
    ("durable", "The staging server is named {}.", "marmot"),
    ("durable", "The user is learning to play the {}.", "oboe"),
    ("durable", "The user's manager is {}.", "Thandi"),
    ("durable", "The user drives a {}.", "Skoda"),
    ("durable", "The next team offsite is in {}.", "Ghent"),
    ("permanent", "The user's cat is called {}.", "Pistachio"),
    ("permanent", "The user was born in {}.", "Dunedin"),
    ("permanent", "The user's first language is {}.", "Catalan"),
    ("durable", "The website is built with {}.", "Eleventy"),
    ("durable", "Backups go to {} every night.", "Backblaze"),
    ("durable", "The user's dentist is Dr. {}.", "Okafor"),
    ("durable", "The user goes swimming every {}.", "Thursday"),
    ("durable", "The mobile app is written in {}.", "Kotlin"),
    ("durable", "Invoices are sent from {}.", "Xero"),
    ("durable", "The user is reading a book about {}.", "lichens"),
]
_BATCH_SIZE = 10
_RECORDS_PER_BATCH = 3
_TIMEOUT_SECONDS = 3 * 3600  # a local model can take minutes over one request


def configure_gateway(bot, options, *, is_guarded):
    for name in ("skills", "notes"):
        shutil.rmtree(bot.workspace / name)
    for name in ("SOUL.md", "USER.md", MEMORY):
        (bot.workspace / name).unlink()
    bot.set_history([])
    bot.defaults.update(model=options.model, maxTokens=options.max_tokens)
    bot.defaults.update(maxToolIterations=options.cap)
    for name in ("NANOBOT_STREAM_IDLE_TIMEOUT_S", "NANOBOT_OPENAI_COMPAT_TIMEOUT_S"):
        bot.env[name] = str(_TIMEOUT_SECONDS)
    bot.configure_guard(enabled=is_guarded, stallMinutes=60)


def measure_dreams(home, model, options, *, is_guarded):
    shutil.rmtree(home, ignore_errors=True)
    with Bot(home, model) as bot:
        configure_gateway(bot, options, is_guarded=is_guarded)
        bot.start()
        fact_cursors = {}
        for batch in batched(FACTS, _BATCH_SIZE, strict=True):
            for index in range(_RECORDS_PER_BATCH):
                facts = batch[index::_RECORDS_PER_BATCH]
                bot.append_history(
                    "\n".join(f"- [{mark}] {text.format(word)}" for mark, text, word in facts)
                )
                cursor = len(bot.read(HISTORY).splitlines())
                fact_cursors |= {word.lower(): cursor for *_, word in facts}
            model.token_counts = []
            report = bot.send_dream(_TIMEOUT_SECONDS)
            counts = model.token_counts
            yield f"{len(counts)} requests, {sum(counts):,} tokens; {report}"
        memory = b"".join(filter(None, bot.read_memory_files().values())).decode().lower()
        unsaved = [cursor for word, cursor in fact_cursors.items() if word not in memory]
        skipped_count = sum(cursor <= bot.cursor for cursor in unsaved)
        pending_count = len(unsaved) - skipped_count
        yield f"saved {len(FACTS) - len(unsaved)}, skipped {skipped_count}, pending {pending_count}"
        for event in bot.read_events():
            yield f"  {event['event']}: {event['message']}"
        if is_guarded and not bot.read_events("evaluated"):
            yield f"try: {bot.run_command('try', '--json').stdout}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="a local OpenAI-compatible base URL, usually ending in /v1")
    parser.add_argument("model")
    parser.add_argument("--relay", choices=FORMATS, default="hermes", help="its tool-call format")
    parser.add_argument("--max-tokens", type=int, default=400, help="for each reply")
    parser.add_argument("--cap", type=int, default=20, help="nanobot's maxToolIterations")
    parser.add_argument("--directory", type=Path, help="cache the model's replies here, to resume")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = options.directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = stack.enter_context(Relay(options.url, options.relay, directory / "replies"))
        print(f"nanobot {dialect.VERSION}, {options.model}")
        for name in ("guarded", "stock"):
            # Both use one path, since it is in the prompt, which is the key of the cache.
            for line in measure_dreams(
                directory / "home", model, options, is_guarded=name == "guarded"
            ):
                print(name, line, flush=True)


if __name__ == "__main__":
    main()
