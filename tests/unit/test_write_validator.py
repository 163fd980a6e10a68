"""Only unmistakable accidents are refused, and only vendor keys are redacted."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanobot_dreamguard.detection.tool_calls import Edit, FileChange
from nanobot_dreamguard.integration import dialect
from nanobot_dreamguard.memory.net_changes import NetChanges
from nanobot_dreamguard.memory.notes import MEMORY, Memory
from nanobot_dreamguard.memory.redaction import redact_secrets
from nanobot_dreamguard.memory.write_validator import WriteValidator
from testbed.scenarios import FULL_MEMORY, TWELVE_NOTES

SKILL = "---\nname: a\ndescription: Use it.\n---\nFirst step.\nSecond step.\n"


def find_reason(after, before=FULL_MEMORY, path=MEMORY, reply_edits=()):
    memory = Memory(Path("/nonexistent"), dialect.get_template_keys(), dialect.is_loadable_skill)
    validator = WriteValidator(NetChanges(memory), [])
    changes = [FileChange(path, before, after, True)]
    violation = validator.find_accident(changes) or validator.find_wipe(
        changes, lambda: reply_edits
    )
    return violation and violation.reason


@pytest.mark.parametrize(
    "after",
    [
        FULL_MEMORY.replace("- ", "  * ").replace("\n", "\r\n"),
        "".join(f"- 项目{index}由某位同事负责。\n" for index in range(12)),
        "".join(TWELVE_NOTES[:4]),
        FULL_MEMORY + "".join(TWELVE_NOTES[:6]),
        FULL_MEMORY + "- Logs are in C:\\new\\notes and end lines with \\n\n- Split on `\\n\\n`.\n",
        FULL_MEMORY + "```\nprintf 'a.\\n- b\\n'\n1| x\n```\n| 1| a |\n2| b | c\n",
        "".join(TWELVE_NOTES[1:]) + "- (The other projects are run by contractors.)\n- [ ]\n[] \n",
        "".join(TWELVE_NOTES[1:]) + "The rest of the schedule is unchanged.\n",
        FULL_MEMORY + "| n/a " * 60 + "|\n" + "=" * 400,
    ],
)
def test_a_deliberate_write_passes(after):
    assert find_reason(after) is None


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (TWELVE_NOTES[0], "drops_most"),
        (FULL_MEMORY * 2, "repeats"),
        *(
            ("".join(TWELVE_NOTES[:6]) + marker, "elision")
            for marker in (
                "(the rest is unchanged)",
                "... existing notes ...",
                "[...]",
                "- …",
                "<!-- remaining entries omitted -->",
            )
        ),
        (FULL_MEMORY + "- Likes " + "green tea and " * 190 + "cake.", "repeated_phrase"),
        (FULL_MEMORY + "8| - New.", "line_numbers"),
        (FULL_MEMORY + r"## New\n- One\n- Two", "escaped_breaks"),
        (FULL_MEMORY + '{\n"cursor": 1,\n"timestamp": "x",\n"content": "y"\n}', "raw_history"),
    ],
)
def test_an_accident_is_refused(after, reason):
    assert find_reason(after) == reason


def test_a_wipe_is_accepted_if_the_same_reply_takes_up_the_text():
    assert (
        find_reason("", reply_edits=[Edit("memory/wiki/a.md", None, FULL_MEMORY.upper())]) is None
    )


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ("", SKILL, None),
        ("", "Do it.\n", "broken_skill"),
        (SKILL, SKILL.replace("Use it.", "a: b: ["), "broken_skill"),
        (SKILL, "", None),
        (SKILL, "Retired.\n", None),
        ("Step.\n", "Step.\nMore.\n", None),
    ],
)
def test_a_skill_stays_loadable_unless_it_is_retired(before, after, reason):
    assert find_reason(after, before, "skills/a/SKILL.md") == reason


@given(st.permutations(TWELVE_NOTES), st.integers(3, 12), st.sampled_from(["-", "*", "1.", "  +"]))
def test_any_reordering_or_partial_removal_passes(notes, kept_count, bullet):
    assert find_reason("".join(bullet + note[1:] for note in notes[:kept_count])) is None


@pytest.mark.parametrize(
    "secret",
    [
        "ghp_" + "a1B2" * 9,
        "sk-ant-" + "api03-" + "Xy9_kQ2-" * 6,
        "AIza" + "Sy8k3" * 7,
        "123456789:" + "AA" + "h7q" * 11,
        "-----BEGIN RSA {0}-----\n{1}\n{1}\nAb==\n-----END RSA {0}-----".format(
            "PRIVATE KEY", "MIIe" * 16
        ),
    ],
)
def test_a_vendor_key_is_redacted_unless_the_file_has_it(secret):
    text = f"- Uses {secret} for now.\n"
    assert (redact_secrets(text), redact_secrets(text, secret)) == (
        "- Uses [redacted] for now.\n",
        text,
    )


@pytest.mark.parametrize(
    "line",
    [
        "Wifi password: Bitwarden",
        "SSH private key: id_ed25519",
        "IMEI 490154203237518, IBAN NL91 ABNA 0417 1643 00",
        "The branch is sk-1234-fix-the-billing-export-timeouts",
        "Uses hf_transfer_2024_settings_for_large_models",
        "Key files begin with -----BEGIN RSA " + "PRIVATE KEY----- and must not be shared",
    ],
)
def test_nothing_else_is_a_secret(line):
    assert redact_secrets(line) == line
