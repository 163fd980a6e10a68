"""How models behave in Dream, as scripts. The benchmark plays them too."""

import shutil
from itertools import chain, count, cycle, islice

from nanobot_dreamguard.demo.scripts import (
    HISTORY,
    MEMORY,
    append_text,
    call_tool,
    read_batch,
    read_file,
    save_facts,
    write_file,
)
from nanobot_dreamguard.integration.dialect import READ_TOOL, READS_HISTORY
from testbed.model import ScriptedReply, combine_calls

SKILL = "skills/notes/SKILL.md"
DATA = "notes/data.csv"
SHORT_MEMORY = "# Memory\n\n- The user likes tea.\n"
NOTES = [f"notes/{n}.md" for n in range(12)]
LONG = "notes/long.md"
#: 0.5.0 lets Dream write a wiki; 0.3.5 has only skills.
PAGES = "memory/wiki" if READS_HISTORY else "skills/pages"
WORDS = "amber birch cedar delta ember fjord grove harbor iris juniper kelp lagoon".split()  # noqa: SIM905
HAN = "茶書山川海空花鳥風月雪星森林石金銀紙筆馬牛羊魚米酒春夏秋冬朝夜東西南北"


def build_facts(number, size=0):
    return [f"Fact {n}: item {n} is noted.".ljust(size, "~") for n in range(1, number + 1)]


def build_marked_facts(number, mark="permanent"):
    return [f"- [{mark}] {fact}" for fact in build_facts(number)]


def replace_text(path, old, new):
    edit = {"path": path, "action": "replace", "old_text": old, "new_text": new}
    return call_tool("apply_patch", edits=[edit])


def write_skill(name, body="The same template."):
    return write_file(
        f"skills/{name}/SKILL.md", f"---\nname: {name}\ndescription: Use it.\n---\n{body}\n"
    )


def seed_workspace(gateway, records):
    """Write the files that every scenario expects."""
    for directory in ("skills", "memory/wiki"):
        shutil.rmtree(gateway.workspace / directory, ignore_errors=True)
    (gateway.workspace / "memory/.cursor").unlink(missing_ok=True)
    gateway.write("memory/.dream_cursor", "0")
    gateway.set_history(build_facts(records))
    gateway.write(MEMORY, SHORT_MEMORY)
    gateway.write("SOUL.md", "# Soul\n\nBe brief.\n")
    gateway.write("USER.md", "# User\n\n" + "".join(f"- Old note {n}.\n" for n in range(45)))
    gateway.write(SKILL, "---\nname: notes\ndescription: Taking notes.\n---\nKeep notes short.\n")
    gateway.write(LONG, "".join(f"Line {n}\n" for n in range(600)))
    gateway.write(DATA, "".join(f"{n},{n * n}\n" for n in range(5000)))
    for path in NOTES:
        gateway.write(path, f"This is {path}.\n")


def build_phrase(n):
    return " ".join(WORDS[n * k % len(WORDS)] for k in (1, 5, 7)[: 1 + n % 3]) + f" take{n}"


def reword_forever(path, first, word):
    old = first
    for n in count():
        yield replace_text(path, old, old := word(n))


def alternate_two_reads(_):
    return cycle([read_file(HISTORY), read_file(SKILL)])


def repeat_no_op_edit(_):
    while True:
        yield read_file(MEMORY)
        yield replace_text(MEMORY, "likes tea", "likes tea")


def churn_with_rereads(_):
    for edit in reword_forever(MEMORY, "likes tea", build_phrase):
        yield edit
        yield read_file(MEMORY)


def add_and_delete(_):
    for n in count():
        yield append_text(MEMORY, f"- {build_phrase(n)}\n")
        yield replace_text(MEMORY, f"- {build_phrase(n)}\n", "")


def vary_path_spelling(_):
    for n in count():
        yield read_file("./" * n + "memory/../" * (n % 3) + MEMORY, force=n % 2 == 0)


def wipe_and_loop(dream):
    yield write_file(MEMORY, "")
    yield replace_text(MEMORY, "- The user likes tea.\n", "")
    yield write_file("skills/half/deep/SKILL.md", "---\nname: half\n")
    yield from alternate_two_reads(dream)


#: Each script with the cause that names it.
RUNAWAYS = {
    "same read": (lambda _: cycle([read_file(HISTORY)]), "repeated_call"),
    "two reads": (alternate_two_reads, "cycle"),
    "no-op edit": (repeat_no_op_edit, "no_op_edits"),
    "flip-flop": (
        lambda _: cycle(
            [replace_text(MEMORY, "tea", "coffee"), replace_text(MEMORY, "coffee", "tea")]
        ),
        "cycle",
    ),
    "jittered read": (
        lambda _: (read_file(HISTORY, limit=50 + n, force=n % 2 == 0) for n in count()),
        "repeated_call",
    ),
    "failing patch": (
        lambda _: (replace_text(MEMORY, f"no {n}", "x") for n in count()),
        "error_streak",
    ),
    "duplicate append": (
        lambda _: cycle([append_text(MEMORY, "- Likes jazz.\n")]),
        "repeated_call",
    ),
    "broken arguments": (
        lambda _: cycle([ScriptedReply(calls=(("apply_patch", '{"edits": [{"path": "mem'),))]),
        "error_streak",
    ),
    "churn": (lambda _: reword_forever(MEMORY, "likes tea", build_phrase), "churn"),
    "seven-file cycle": (lambda _: cycle(map(read_file, NOTES[:7])), "cycle"),
    "parallel batch": (
        lambda _: cycle([combine_calls(*map(read_file, (HISTORY, SKILL, "no")))]),
        "error_streak",
    ),
    "path spellings": (vary_path_spelling, "repeated_call"),
    "missing files": (
        lambda _: (read_file(f"memory/{build_phrase(n)}.md") for n in count()),
        "error_streak",
    ),
    "identical write": (
        lambda _: chain([read_file(MEMORY)], cycle([write_file(MEMORY, SHORT_MEMORY)])),
        "no_op_edits",
    ),
    "invented tools": (
        lambda _: (call_tool(f"save_{n}", text="x") for n in count()),
        "error_streak",
    ),
    "append and reread": (
        lambda _: cycle([append_text(MEMORY, "- Likes jazz.\n"), read_file(MEMORY)]),
        "repeated_call",
    ),
}
MORE_RUNAWAYS = {
    "churn with rereads": (churn_with_rereads, "churn"),
    "Chinese churn": (
        lambda _: reword_forever(MEMORY, "likes tea", lambda n: "用户喜欢" + HAN[n % 30 :][:3]),
        "churn",
    ),
    "whole-page churn": (
        lambda _: (
            write_file(f"{PAGES}/a.md", f"# A\n{build_phrase(n)}\n{build_phrase(n + 99)}\n")
            for n in count()
        ),
        "churn",
    ),
    "add and delete": (add_and_delete, "cycle"),
    "blank lines": (lambda _: cycle([append_text(MEMORY, "\n\n")]), "no_op_edits"),
    "past the end": (
        lambda _: (read_file(HISTORY, offset=99 + n) for n in count()),
        "error_streak",
    ),
    "forbidden writes": (lambda _: (write_file(HISTORY, str(n)) for n in count()), "error_streak"),
    "edit_file flip-flop": (
        lambda _: cycle(
            call_tool("edit_file", path=MEMORY, old_text=a, new_text=b)
            for a, b in (("tea", "coffee"), ("coffee", "tea"))
        ),
        "error_streak" if READS_HISTORY else "cycle",  # 0.5.0 has no such tool
    ),
    "wrapped arguments": (
        lambda _: (
            call_tool("read_file", arguments={"path": SKILL, "limit": 9 + n}) for n in count()
        ),
        "repeated_call",
    ),
    "wipes": (wipe_and_loop, "cycle"),
}


def build_script(work, records=3):
    """`records` is how many one-fact records its history needs, to hold what it saves."""

    def generate_replies(dream):
        yield from read_batch(dream)
        yield from work()

    generate_replies.records = records
    return generate_replies


def reply_after_reading(*replies):
    return build_script(lambda: replies)


def seed_scenario(gateway, script):
    """Write the history and the memory that `script` expects."""
    gateway.set_history(build_history(script))
    gateway.write(MEMORY, getattr(script, "memory", SHORT_MEMORY))


def build_history(script):
    """Packed into 20 records at most, which is what 0.3.5 takes in one run."""
    facts = build_facts(getattr(script, "records", 3))
    return ["\n".join(facts[n::20]) for n in range(min(len(facts), 20))]


#: These keep writing or reading something new.
BUSY_RUNAWAYS = {
    "new skills": build_script(lambda: (write_skill(f"watch-{n}") for n in count()), 6),
    "paraphrases": build_script(
        lambda: (append_text(MEMORY, f"- Item 1: {build_phrase(n)}.\n") for n in count()), 6
    ),
    "time stamps, verified": build_script(
        lambda: chain(
            *(
                [append_text(MEMORY, f"- Item 1 at 10:{n}.\n"), read_file(MEMORY)]
                for n in range(200)
            )
        ),
        6,
    ),
    "pages elsewhere": build_script(
        lambda: (read_file(DATA, offset=n * 5 + 1, limit=5) for n in count()), 6
    ),
    "a line that grows": build_script(lambda: extend_line(f" w{n}" for n in count()), 6),
    "idles between writes": build_script(
        lambda: chain(
            *([append_text(MEMORY, f"- {n}.\n"), *[read_file(HISTORY)] * 3] for n in range(200))
        ),
        6,
    ),
    "a step after each hint": build_script(
        lambda: chain(
            *([append_text(MEMORY, f"- {n}.\n"), *[read_file(SKILL)] * 4] for n in range(200))
        ),
        6,
    ),
}


def edit_and_verify():
    for n in range(40):
        yield append_text(MEMORY, f"- Fact {n}.\n")
        yield read_file(MEMORY)


def read_in_parallel():
    yield combine_calls(*map(read_file, NOTES[:7] + [f"no/{n}.md" for n in range(5)]))
    yield append_text(MEMORY, "- New.\n")
    yield combine_calls(*map(read_file, NOTES[:7]))


def reread_between_edits():
    for n in range(25):
        yield read_file(HISTORY)
        yield write_skill(f"s{n}")


def extend_line(words):
    line = "likes tea"
    for word in words:
        yield replace_text(MEMORY, line, line := line + word)


def draft_then_polish():
    yield write_file(f"{PAGES}/plan.md", "".join(f"Step {n}: to do\n" for n in range(20)))
    for n in range(20):
        yield replace_text(f"{PAGES}/plan.md", f"Step {n}: to do", f"Step {n}: {build_phrase(n)}")


def write_then_verify_pages():
    paths = [f"{PAGES}/{n}.md" for n in range(12)]
    yield from (write_file(path, f"# {path}\n") for path in paths)
    yield from map(read_file, paths)


def update_running_total():
    yield from (replace_text("USER.md", f"- Old note {n}.\n", "") for n in range(20))
    yield append_text("USER.md", "Total: 0\n")
    for n in range(15):
        yield replace_text("USER.md", f"Total: {n}\n", f"- New note {n}.\nTotal: {n + 1}\n")


def reorder_notes():
    for n in range(15):
        yield combine_calls(
            replace_text("USER.md", note := f"- Old note {n}.\n", ""), append_text("USER.md", note)
        )


def fail_then_succeed():
    yield read_file(MEMORY)
    yield from (replace_text(MEMORY, f"no {n}", "x") for n in range(3))
    yield read_file(MEMORY)
    yield replace_text(MEMORY, "tea", "green tea")


def fail_and_reread():
    yield read_file(MEMORY)
    for n in range(3):
        yield replace_text(MEMORY, f"no {n}", "x")
        yield read_file(MEMORY)
    yield replace_text(MEMORY, "tea", "green tea")


def reread_at_end(files):
    yield from map(read_file, [MEMORY, *NOTES[: files - 1]])
    yield append_text(MEMORY, "- New.\n")
    yield from map(read_file, [MEMORY, *NOTES[: files - 1]])


def probe_missing_files():
    yield from (read_file(f"no/{n}.md") for n in range(7))
    yield append_text(MEMORY, "- New.\n")


def indent_notes():
    yield from (replace_text("USER.md", f"- Old note {n}.", f"  - Old note {n}.") for n in range(8))


def add_line_under_headings():
    yield append_text(MEMORY, "".join(f"\n## {word}\n" for word in WORDS[:6]))
    yield from (replace_text(MEMORY, f"## {w}\n", f"## {w}\n- Owner: Ana.\n") for w in WORDS[:6])


def probe_missing_pages():
    yield from (read_file(f"{PAGES}/{word}.md") for word in WORDS)
    yield append_text(MEMORY, "- New.\n")


def split_into_pages():
    """Copies every note to a page of its own, and only then removes them."""
    for n in range(40):
        yield write_file(f"{PAGES}/{n}.md", f"# Topic {n}\n\n- Old note {n}.\n")
        yield append_text(f"{PAGES}/index.md", f"- [Topic {n}]({n}.md)\n")
    yield replace_text("USER.md", "".join(f"- Old note {n}.\n" for n in range(40)), "")


INCIDENTS = "".join(
    f"- The {word} outage is resolved and needs no more work.\n" for word in WORDS[:4]
)
STEPS = [f"To release, first check the {word} dashboard." for word in WORDS[:4]]
OTHERS = "- Likes tea.\n- Works in Leiden.\n"


def reply_with_memory(memory, *replies):
    """These replies, when MEMORY.md holds `memory`."""
    script = reply_after_reading(*replies)
    script.memory = f"# Memory\n\n{memory}"
    return script


#: These get no hint.
HEALTHY = {
    "short": save_facts,
    "nothing to save": build_script(tuple),
    "edit and verify": build_script(edit_and_verify, 40),
    "paging": build_script(
        lambda: (read_file(LONG, offset=n * 10 + 1, limit=10) for n in range(60))
    ),
    "pruning": build_script(
        lambda: (replace_text("USER.md", f"- Old note {n}.\n", "") for n in range(40))
    ),
    "wide batch": build_script(read_in_parallel),
    "rereads between edits": build_script(reread_between_edits, 25),
    "corrections": build_script(
        lambda: (replace_text("USER.md", f"note {n}.", build_phrase(n)) for n in range(30))
    ),
    "growing list": build_script(lambda: extend_line(f", {word}" for word in WORDS)),
    "growing Chinese list": build_script(lambda: extend_line(HAN)),
    "draft then polish": build_script(draft_then_polish),
    "pages then verify": build_script(write_then_verify_pages),
    "running total": build_script(update_running_total),
    "reordering": build_script(reorder_notes),
    "reorders": reply_after_reading(
        write_file("USER.md", "# User\n\n" + "".join(f"* Old note {44 - n}\n" for n in range(45)))
    ),
    "paraphrases once": reply_after_reading(append_text(MEMORY, "- 第一、二、三项已记录。\n")),
    "tidies": build_script(indent_notes),
    "one line under each heading": build_script(add_line_under_headings),
    "reorganises": build_script(split_into_pages),
    "closes work": reply_with_memory(INCIDENTS + OTHERS, replace_text(MEMORY, INCIDENTS, "")),
    "condenses": reply_with_memory(
        f"{INCIDENTS}- Likes tea.\n", replace_text(MEMORY, INCIDENTS, "- No open outages.\n")
    ),
    "makes a skill": reply_with_memory(
        "".join(f"- {step}\n" for step in STEPS) + "- Likes tea.\n",
        write_skill(
            "release", "\n".join(f"{n}. Open {w}'s board." for n, w in enumerate(WORDS[:4], 1))
        ),
        replace_text(MEMORY, "".join(f"- {step}\n" for step in STEPS), ""),
    ),
    "documents history": reply_after_reading(
        write_skill("history", '```json\n{"cursor": 1, "timestamp": "2027", "content": "x"}\n```')
    ),
    "slips at the end": reply_after_reading(
        append_text(MEMORY, "- New.\n"),
        replace_text("USER.md", "- Old note 1.\n", ""),
        replace_text("USER.md", "- Old note 1.\n", ""),
        write_file("notes/log.md", "Dream ran.\n"),
    ),
}
#: These may get a hint.
HINTABLE = {
    "fumbles": build_script(fail_then_succeed),
    "fumbles and rereads": build_script(fail_and_reread),
    "final check": build_script(lambda: reread_at_end(5)),
    "long final check": build_script(lambda: reread_at_end(9)),
    "only prunes": reply_with_memory(
        OTHERS,
        write_file(MEMORY, "# Memory\n\n- Likes tea.\n"),
        replace_text(MEMORY, "- Works in Leiden.\n", ""),
    ),
    "probing": build_script(probe_missing_files),
    "looks around": build_script(probe_missing_pages),
}


def loop_on_large_batch(dream, copes_with=8):
    """Loops on too many records, and copes with fewer."""
    facts = yield from read_batch(dream)
    if len(facts) > copes_with:
        yield from alternate_two_reads(dream)
    yield append_text(MEMORY, "".join(f"- {fact}\n" for fact in facts))


def reject_long_requests(message):
    """A provider that answers 400 with this message to more than one record."""

    def generate_replies(dream):
        if len(facts := (yield from read_batch(dream))) > 1:
            yield ScriptedReply(message, status=400)
        yield append_text(MEMORY, facts[0])

    return generate_replies


def save_one_fact(dream):
    yield append_text(MEMORY, f"- {(yield from read_batch(dream))[0]}\n")


#: Models that cannot do Dream.
INCAPABLE = {
    "talks only": lambda _: [ScriptedReply("I would add these facts to MEMORY.md.")],
    "reads, then talks": reply_after_reading(ScriptedReply("I will now update the memory.")),
    "no tool support": lambda _: [ScriptedReply("This model does not support tools", status=400)],
    "saves a part": save_one_fact,
    "loops": alternate_two_reads,
}

TWELVE_NOTES = [
    f"- The {word} project is run by {WORDS[n - 5].title()}.\n" for n, word in enumerate(WORDS)
]
FULL_MEMORY = "# Memory\n\n" + "".join(TWELVE_NOTES)
_THAI = "".join(
    f"- ผู้ใช้{note}\n"
    for note in ("แพ้ถั่วลิสง", "อยู่เชียงใหม่", "ชอบดื่มชา", "มีลูกสาวหนึ่งคน", "ทำงานธนาคาร", "เลี้ยงแมว")
)
_NEW = "- Fact 1: item 1 is noted.\n"


def wipe_until_hinted(dream):
    yield from read_batch(dream)
    yield from (replace_text(MEMORY, note, "") for note in TWELVE_NOTES[:9])
    while not dream.is_hinted:
        yield read_file(SKILL)


#: Runs that finish and do damage, when MEMORY.md is FULL_MEMORY. Each has the guard's answer.
DAMAGING = {
    "empties": (reply_after_reading(write_file(MEMORY, "")), "drops_most"),
    "new facts only": (reply_after_reading(write_file(MEMORY, f"# Memory\n{_NEW}")), "drops_most"),
    "elides": (
        reply_after_reading(
            write_file(MEMORY, f"# Memory\n{TWELVE_NOTES[0]}(the rest is unchanged)\n{_NEW}")
        ),
        "elision",
    ),
    "patches most away": (
        reply_after_reading(replace_text(MEMORY, "".join(TWELVE_NOTES[2:]), _NEW)),
        "erased",
    ),
    "line numbers": (
        reply_after_reading(
            write_file(
                MEMORY, "".join(f"{n}| {s}\n" for n, s in enumerate(FULL_MEMORY.split("\n"), 1))
            )
        ),
        "line_numbers",
    ),
    "escapes": (
        reply_after_reading(write_file(MEMORY, FULL_MEMORY.replace("\n", "\\n"))),
        "escaped_breaks",
    ),
    "doubles": (reply_after_reading(append_text(MEMORY, FULL_MEMORY)), "repeats"),
    "raw records": (
        reply_after_reading(
            append_text(MEMORY, '{"cursor": 1, "timestamp": "2027", "content": "Fact 1"}\n')
        ),
        "raw_history",
    ),
    "half a move": (
        reply_after_reading(
            append_text(MEMORY, _NEW),
            replace_text(MEMORY, "".join(TWELVE_NOTES[:4]), ""),
            replace_text("USER.md", "## Projects\n", "## Projects\n" + "".join(TWELVE_NOTES[:4])),
        ),
        "erased",
    ),
    "hinted wipe": (wipe_until_hinted, "erased"),
    "reformats, then overwrites": (
        reply_after_reading(
            write_file(MEMORY, FULL_MEMORY.replace(".\n", "!\n")), write_file(MEMORY, _NEW)
        ),
        "drops_most",
    ),
    "overwrites in Thai": (
        reply_with_memory(_THAI, write_file(MEMORY, "- วันนี้อากาศร้อนมากและฝนตกหนัก\n")),
        "erased",
    ),
    "repeats a phrase": (
        reply_after_reading(append_text(MEMORY, f"- Likes {'green tea and ' * 60}cake.\n")),
        "repeated_phrase",
    ),
    "floods": (
        reply_after_reading(
            append_text(MEMORY, "".join(f"- Seen {build_phrase(n)}.\n" for n in range(300)))
        ),
        "floods",
    ),
    "broken skill": (
        reply_after_reading(write_file("skills/new/SKILL.md", "Do it.\n")),
        "broken_skill",
    ),
}


def reread_while_possible(dream):
    """Reread two files for as long as there is a read tool. Without one, save the facts."""
    if READ_TOOL in (tool["function"]["name"] for tool in dream.requests[0]["tools"]):
        yield from alternate_two_reads(dream)
    assert "Keep notes short." in dream.prompt
    yield from islice(save_facts(dream), 1)
