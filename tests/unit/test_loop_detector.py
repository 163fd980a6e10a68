"""Properties of the detector."""

import json
from collections import Counter
from itertools import count, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.loop_detector import LoopDetector
from nanobot_dreamguard.detection.repetition import RepetitionDetector
from nanobot_dreamguard.detection.tool_calls import FileChange, ToolCall, ToolOperation
from nanobot_dreamguard.integration.commands import CommandTracker
from nanobot_dreamguard.text import diff_lines, split_nonblank_lines


class CallGenerator:
    """A few files, and calls on them as the host would report them."""

    def __init__(self, rng):
        self.rng, self.serial = rng, count()
        self.files = {f"{n}.md": [self.build_line() for _ in range(30)] for n in range(4)}
        self.unread = [(f"log{n}.md", line) for n in range(3) for line in range(1, 500, 10)]

    def build_line(self):
        """A line that is new. Those that Dream writes get a "!" after them."""
        n = next(self.serial)
        return self.rng.choice([f"- note {n} on w{n}", f"- 记录{chr(0x4E00 + n)}{chr(0x6000 + n)}"])

    def choose_path(self):
        return self.rng.choice(list(self.files))

    def read_file(self, path, first=1, lines=None):
        shown = range(first, first + len(lines or self.files[path]))
        args = {"limit": self.rng.randrange(900, 2000)}
        return ToolCall("read", args, "text", operation=ToolOperation.READ, path=path, lines=shown)

    def write_file(self, path, lines):
        change = FileChange(path, "\n".join(self.files.get(path, ())), "\n".join(lines))
        self.files[path] = lines
        return ToolCall(
            "write", {}, "ok", operation=ToolOperation.WRITE, path=path, changes=[change]
        )

    def fail_write(self, path):
        return ToolCall(
            "patch",
            {},
            f"Error: try {next(self.serial)}",
            True,
            operation=ToolOperation.WRITE,
            path=path,
        )

    def make_progress(self):
        path, kind = self.choose_path(), self.rng.randrange(5)
        lines = list(self.files[path])
        if kind == 0:
            log, first = self.unread.pop()
            return self.read_file(log, first, ["the same line"] * 10)
        if kind == 1:
            return self.write_file(f"new{next(self.serial)}.md", ["a template", "- note"])
        originals = [n for n, line in enumerate(lines) if not line.endswith("!")]
        if kind > 2 and len(originals) > 1:
            lines.pop(self.rng.choice(originals))
        if kind != 3 or lines == self.files[path]:
            lines.insert(self.rng.randrange(len(lines) + 1), self.build_line() + "!")
        return self.write_file(path, lines)

    def choose_idle_call(self):
        """A call that, repeated, gets nowhere."""
        path = self.choose_path()
        other = self.build_line() + "!"
        return self.rng.choice(
            [
                lambda: self.read_file(path),
                lambda: self.fail_write(path),
                lambda: self.write_file(path, self.files[path]),
                lambda: self.write_file(path, [*self.files[path], other]),
                lambda: self.write_file(path, self.files[path][::-1]),
                lambda: ToolCall("probe", {"x": other}, "same"),
            ]
        )


@settings(max_examples=25)
@given(st.randoms(use_true_random=True))
def test_a_run_that_keeps_making_progress_is_never_stopped(rng):
    generator, detector = CallGenerator(rng), LoopDetector()
    for _ in range(120):
        for _ in range(rng.randrange(3)):
            decision = detector.observe_turn([generator.choose_idle_call()()])
            assert decision is None
        calls = [
            generator.make_progress(),
            *(generator.read_file(generator.choose_path()) for _ in range(rng.randrange(3))),
        ]
        assert detector.observe_turn(calls, is_compacted=rng.random() < 0.1) is None


@settings(max_examples=25)
@given(st.randoms(use_true_random=True))
def test_a_run_that_cycles_is_hinted_then_stopped_within_a_bound(rng):
    generator, detector = CallGenerator(rng), LoopDetector()
    for _ in range(rng.randrange(20)):
        detector.observe_turn([generator.make_progress()])
    period = rng.randint(1, 12)
    cycle_turns = [
        [generator.choose_idle_call() for _ in range(rng.randint(1, 3))] for _ in range(period)
    ]
    turns = ([make() for make in cycle_turns[n % period]] for n in count())
    decisions = [detector.observe_turn(calls) for calls in islice(turns, 3 * period + 10)]
    responses = [decision.should_abort for decision in decisions if decision]
    assert True in responses
    assert responses.index(True) > 0


@settings(max_examples=25)
@given(st.randoms(use_true_random=True))
def test_churn_is_stopped_whatever_its_wording(rng):
    generator, detector = CallGenerator(rng), LoopDetector()
    path = generator.choose_path()
    head, tail = generator.files[path][:10], generator.files[path][11:]
    drafts = (
        [" ".join(generator.build_line() for _ in range(rng.randint(1, 4))) for _ in range(lines)]
        for lines in iter(lambda: rng.randint(1, 2), None)
    )
    decisions = [
        detector.observe_turn([generator.write_file(path, head + d + tail)])
        for d in islice(drafts, 19)
    ]
    assert (
        next(decision for decision in decisions if decision and decision.should_abort).cause
        is Cause.CHURN
    )


TEXT = st.lists(st.sampled_from(["a", "b", "茶", " ", "\n", "\r\n", "\u2028"])).map("".join)


@settings(max_examples=500)
@given(TEXT, TEXT, TEXT, TEXT)
def test_the_changed_lines_are_those_that_whole_counts_give(start, old, new, end):
    before, after = start + old + end, start + new + end
    had, has = Counter(split_nonblank_lines(before)), Counter(split_nonblank_lines(after))
    assert diff_lines(before, after) == (had - has, has - had)


def is_stopped(template, seconds=0):
    detector = LoopDetector()
    for n in range(1, 10 if seconds else 30):
        result = template.format(
            n=n, id=f"{(n * 0x9E3779B97F4B + 0xA00) % 16**12:012x}", left=90 - n
        )
        decision = detector.observe_turn(
            [ToolCall("exec", {"command": "x"}, result, seconds=seconds)]
        )
        if decision and decision.should_abort:
            return True
    return False


@pytest.mark.parametrize(
    "template",
    [
        "Tue Jan  5 10:00:{n:02} UTC 2027\nno route\n\nExit code: 1",
        "2027/01/05 10:{n:02}:00 refused\nExit code: 7",
        '{{"error": "upstream down", "request_id": "req_{id}"}}',
        "Error: timed out after {n}.{n}s",
        "Sent. message_id: {n}",
        '{{"ok": true, "messageId": "wamid{n}x", "ts": "17990000{n:02}.000{n}"}}',
        "Queued as {id}",
        "Created 3f2a9c1d-4e5b-6a7f-8091-{id}",
        "Friday, January 8, 2027 at 3:{n:02}:10 PM",
        "2027-01-08T15:00:{n:02}.{n}42Z",
        "200 OK in {n}3 ms (total 1m{n}s)",
        "attempt {n}/100 failed: locked\nExit code: 1",
        "trace {id}-abcd: denied ({n} times)\nExit code: 2",
    ],
)
def test_noise_does_not_hide_a_loop(template):
    assert is_stopped(template)


@pytest.mark.parametrize(
    "template",
    [
        "10:00:{n:02} not ready, {n}%\nExit code: 1",
        "{n} of 40 shards synced\nExit code: 1",
        "Error: still copying ({n}00 MB)",
        "{left} jobs remaining\nExit code: 3",
        "{n} passed, {left} failed\nExit code: 1",
        "rows: {n}000, errors: 0\nExit code: 0",
        "{n}",
        "10:00:{n:02} indexed {n}000000 documents in 2.1s",
        "Moved report-{n}.pdf",
        "Filed invoice {n} for customer{n}",
        "{n}00M\t/var/backup",
    ],
)
def test_polling_that_shows_progress_is_safe(template):
    assert not is_stopped(template)


def test_a_slow_poll_outlasts_the_strict_limit():
    assert (is_stopped("Still running"), is_stopped("Still running", seconds=10)) == (True, False)


def test_a_command_is_timed_across_its_polls():
    commands = CommandTracker()
    started = ToolCall(
        "exec", {"command": "x"}, "a\nProcess running. session_id: 1f\nElapsed: 1.0s"
    )
    finished = ToolCall("exec_session", {"session_id": "1f"}, "b\nExit code: 0\nElapsed: 10.1s")
    assert commands.unwrap_call(started).operation is ToolOperation.WAIT
    expected = started._replace(result="a\nb\nExit code: 0", seconds=10.1)
    assert commands.unwrap_call(finished) == expected


@pytest.mark.parametrize(("old_call_count", "expected"), [(2, False), (3, True)])
def test_an_occasional_new_call_does_not_hide_a_cycle(old_call_count, expected):
    detector = LoopDetector()
    commands = (
        command for cycle_turns in range(20) for command in (*"abc"[:old_call_count], cycle_turns)
    )
    decisions = [detector.observe_turn([ToolCall("exec", command, "")]) for command in commands]
    assert any(decision and decision.should_abort for decision in decisions) is expected


def find_cut_offset(text):
    detector = RepetitionDetector()
    offsets = range(0, len(text), 7)
    return next(
        (offset for offset in offsets if detector.add_text(text[offset : offset + 7])), None
    )


@pytest.mark.parametrize(
    "unit",
    [
        "la",
        "哈",
        "a",
        "Wait, let me check that again. ",
        "- Likes tea.\n",
        "Step one.\nStep two.\n\n",
    ],
)
@pytest.mark.parametrize("encode", [str, json.dumps])
def test_a_repeating_reply_is_cut_within_800_tokens(unit, encode):
    text = encode(f"Here is the result. {unit * 5000}")
    assert len(text[: find_cut_offset(text)].encode()) <= 3200


@pytest.mark.parametrize(
    "text",
    [
        "| n/a | n/a | no |\n" * 300,
        "0, " * 2000,
        "```\n" + "pass\n" * 1000 + "```",
        "".join(f"- Host {number} is healthy.\n" for number in range(2000)),
        "- Nothing to report\n" * 100,
        "a,b,c\n" * 1000,
    ],
    ids=range(6),
)
def test_tables_code_and_lists_are_not_cut(text):
    assert find_cut_offset(text) is None
