"""Which attempts commit, which need trust, and which get a `pruned` event."""

import pytest

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.memory.notes import MEMORY
from testbed.scenarios import FULL_MEMORY, TWELVE_NOTES, build_marked_facts

SKILL_HEADER = "---\nname: a\ndescription: Use it.\n---\n"


def run_attempt(host, *calls, memory=FULL_MEMORY):
    """Make `calls`, each a tool name and its arguments, and return the run's cause."""

    def make_calls(tools):
        for name, *arguments in calls:
            getattr(tools, name)(*arguments)

    host.settings["maxFailedAttempts"] = 1
    host.write_text(MEMORY, memory)
    host.append_history(*build_marked_facts(6))
    return host.run_dream(make_calls).get("cause")


ADD = ("append_text", MEMORY, "- New.\n")
REMOVE_ONE = ("replace_text", MEMORY, TWELVE_NOTES[0], "")
FAILED_MOVE = ("replace_text", "USER.md", "## Missing\n", TWELVE_NOTES[0])

NEEDS_NO_TRUST = {
    "adds": [ADD],
    "removes one note": [REMOVE_ONE],
    "removes it twice": [REMOVE_ONE, REMOVE_ONE],
    "changes bullets and adds": [
        ("write_file", MEMORY, FULL_MEMORY.replace("- ", "  *  ") + "New")
    ],
    "overwrites its own draft": [
        ("write_file", "USER.md", "- Draft.\n"),
        ("write_file", "USER.md", "- Final.\n"),
    ],
    "moves every note": [("write_file", "USER.md", FULL_MEMORY), ("write_file", MEMORY, "")],
    "finishes a move at the second try": [
        REMOVE_ONE,
        FAILED_MOVE,
        ("append_text", "USER.md", TWELVE_NOTES[0]),
    ],
    "adds, then writes to a denied path": [ADD, ("write_file", "denied/log.md", "Dream ran.\n")],
}
NEEDS_TRUST = {
    "changes nothing": ([], "nothing_saved"),
    "adds a heading": ([("append_text", MEMORY, "## More\n")], "nothing_saved"),
    "rewords in a whole-file write": (
        [("write_file", MEMORY, FULL_MEMORY.replace("amber", "x"))],
        "erased",
    ),
    "removes a third of memory": (
        [("replace_text", MEMORY, "".join(TWELVE_NOTES[:4]), "")],
        "erased",
    ),
    "leaves half a move": ([ADD, REMOVE_ONE, FAILED_MOVE], "erased"),
    "confirms a wipe": ([("write_file", MEMORY, "")] * 2, "erased"),
}


@pytest.mark.parametrize("name", NEEDS_NO_TRUST)
def test_an_attempt_commits_without_trust(host, name):
    assert (run_attempt(host, *NEEDS_NO_TRUST[name]), host.list_events("evaluated")) == (None, [])


@pytest.mark.parametrize("name", NEEDS_TRUST)
def test_an_attempt_commits_only_with_trust(host, name):
    calls, cause = NEEDS_TRUST[name]
    assert (run_attempt(host, *calls), host.read_text(), host.cursor) == (cause, FULL_MEMORY, 0)
    host.trust_model()
    assert (run_attempt(host, *calls), host.cursor) == (None, 12)


def test_a_wipe_that_is_not_confirmed_keeps_the_records_pending(host):
    host.trust_model()
    assert (
        run_attempt(host, ("append_text", "SOUL.md", "- A."), ("write_file", MEMORY, ""))
        == "refused"
    )


def test_a_flood_is_refused_whole_or_in_parts(host):
    def build_junk(start, line_count):
        return "".join(f"- Observation {n} was made.\n" for n in range(start, start + line_count))

    parts = [("append_text", MEMORY, build_junk(start, 50)) for start in (0, 50)]
    assert run_attempt(host, ("append_text", MEMORY, build_junk(0, 300)), *parts) == "refused"
    assert [event["reason"] for event in host.list_events("write_refused")] == ["floods"] * 2


@pytest.mark.parametrize(("path", "word"), [("USER.md", "rack"), ("memory/wiki/a.md", "bay")])
def test_moving_a_large_file_is_no_flood(host, path, word):
    host.trust_model()
    notes = "".join(f"- Server {n} is in rack {n % 7}.\n" for n in range(400))
    calls = ("write_file", path, notes.replace("rack", word)), ("write_file", MEMORY, "# Memory\n")
    assert (run_attempt(host, *calls, memory=notes), host.list_events("write_refused")) == (
        None,
        [],
    )


@pytest.mark.parametrize(
    "reads",
    [
        [("memory/history.jsonl", 1)] * 3,
        [(MEMORY, 1)] * 3,
        [(MEMORY, 1), (MEMORY, 6), (MEMORY, 11)],
        [(MEMORY, 1), ("USER.md", 1), ("SOUL.md", 1)],
    ],
)
def test_idling_between_writes_uses_up_the_quota(host, reads):
    calls = []
    for index in range(100):
        calls += [
            ("append_text", MEMORY, f"- Line {index}.\n"),
            *(("read_file", *r) for r in reads),
        ]
    assert run_attempt(host, *calls)
    assert host.list_events("finished")[0]["requests"] <= 60


@pytest.mark.parametrize(
    ("path", "before", "old", "new", "expected"),
    [
        (MEMORY, FULL_MEMORY, "".join(TWELVE_NOTES[:5]), "", [(5, 0)]),
        (MEMORY, FULL_MEMORY, "".join(TWELVE_NOTES[:2]), "", []),
        (MEMORY, FULL_MEMORY, "".join(TWELVE_NOTES), "".join(TWELVE_NOTES).upper(), []),
        ("SOUL.md", "- Ask before paying.\n", "Ask", "Never ask", [(1, 1)]),
        ("SOUL.md", "- Ask before paying.\n", "", "- Be brief.\n", []),
        (
            "skills/a/SKILL.md",
            f"{SKILL_HEADER}1. Test.\n2. Ship.\n",
            "1. Test.\n2.",
            "1.",
            [(1, 1)],
        ),
    ],
)
def test_a_large_deletion_or_a_changed_rule_is_logged(host, path, before, old, new, expected):
    host.trust_model()
    host.write_text(path, before)
    assert run_attempt(host, ("replace_text", path, old, new)) is None
    assert [(event["notes"], event["rules"]) for event in host.list_events("pruned")] == expected


def test_deletions_are_counted_over_all_batches_of_a_run(host):
    notes = iter(TWELVE_NOTES)
    host.write_text(MEMORY, FULL_MEMORY)
    host.append_history(*build_marked_facts(160))
    host.run_dream(lambda _: Cause.PROVIDER_ERROR)
    host.run_dream(lambda tools: tools.replace_text(MEMORY, next(notes), ""))
    assert [event["notes"] for event in host.list_events("pruned")] == [5]
