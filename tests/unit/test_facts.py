"""Parsing the facts of a record."""

import pytest

from nanobot_dreamguard.history import facts
from nanobot_dreamguard.history.records import Record


def build_record(content):
    return Record(1, "2027-01-01 10:00", content, content, content)


def parse_lines(content):
    return [(fact.mark, fact.text) for fact in facts.iter_lasting_facts([build_record(content)])]


@pytest.mark.parametrize(
    "line",
    [
        "- [permanent] Likes tea",
        "[PERMANENT] Likes tea\r\n",
        "* **[Permanent]** Likes tea",
        "12. [**permanent**]: Likes tea",
        "  • `[permanent]`  Likes\u00a0tea ",
        "-[permanent] - Likes tea",
        "- **Permanent:** Likes tea",
        "- Likes tea [permanent]",
        "\ufeff- 【permanent】Likes tea",
        "- [durable][permanent] Likes tea",
        "## [permanent]\n- Likes tea",
        "# Summary\n- [ephemeral] Busy\n  - today\n- [skip] Hi\n(nothing)\n(permanent) Likes tea",
    ],
)
def test_marks_are_read_as_models_write_them(line):
    assert parse_lines(line) == [("permanent", "Likes tea")]


def test_lines_without_a_mark_and_marks_in_a_row():
    assert parse_lines("- Plain\n- [durable] A - [ephemeral] B - [correction] C") == [
        ("plain", "Plain"),
        ("durable", "A"),
        ("correction", "C"),
    ]
    assert parse_lines("- [durable] Has a (permanent) contract") == [
        ("durable", "Has a (permanent) contract")
    ]
