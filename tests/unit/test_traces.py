"""`dreamguard audit FILE`."""

import gzip
import json
import resource
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from nanobot_dreamguard.cli import traces
from nanobot_dreamguard.cli.app import app


def build_trace(name, calls):
    keys = ("turn", "tool", "args", "result", "error")
    run = {"name": name, "calls": [dict(zip(keys, call, strict=True)) for call in calls]}
    return json.dumps(run, ensure_ascii=False).encode() + b"\n"


FILE = b"".join(
    [
        build_trace("batches", [(n // 2, "sh", {"cmd": n % 2}, "same", False) for n in range(40)]),
        build_trace("polling", [(n, "status", {}, f"{n}%\u2028", False) for n in range(40)]),
        build_trace("[red]\x1b[2J", [(n, "sh", {"cmd": n}, "denied", True) for n in range(40)]),
    ]
)


@pytest.fixture
def run_audit(tmp_path):
    def run_audit(data, *options):
        (tmp_path / "trace").write_bytes(data)
        return CliRunner().invoke(app, ["audit", str(tmp_path / "trace"), *options])

    return run_audit


@pytest.mark.parametrize(
    "data",
    [
        FILE,
        gzip.compress(FILE),
        b"\xef\xbb\xbf" + FILE.replace(b"\n", b"\r\n \r\n"),
        FILE.strip(),
        FILE.replace(b"\n", b"\r"),
    ],
    ids=["plain", "gzip", "Windows", "no final newline", "CR"],
)
def test_each_run_gets_its_cause_and_stop(run_audit, data):
    rows = [json.loads(line) for line in run_audit(data, "--json").stdout.splitlines()]
    stops = [(row["cause"], row["stop_call"]) for row in rows]
    assert stops == [("repeated_call", 10), (None, None), ("error_streak", 5)]


def test_a_runs_name_stays_text(run_audit):
    assert r"[red]\x1b[2J" in run_audit(FILE).stdout


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FILE + b'{"name": "secret', "line 4: not JSON"),
        (b"[]", "line 1: not a JSON object"),
        (b'{"name": "a", "calls": [{"turn": "secret"}]}', "line 1: calls.0.turn"),
        (FILE.decode().encode("utf-16"), "not UTF-8"),
        (gzip.compress(FILE)[:-30], "cut short"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_malformed_trace_gets_a_clear_error(run_audit, data, message):
    result = run_audit(data, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert "secret" not in result.stderr


def test_an_oversized_trace_is_refused(run_audit):
    result = run_audit(gzip.compress(b" " * (traces.MAX_LINE_CHARS + 1), 1))
    assert result.exit_code == 2
    assert "over the limits" in result.stderr


def build_reads(result):
    return [(n, "read_file", {"path": f"{n}"}, result, False) for n in range(2000)]


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b'{"name": "a", "calls": [%b{}]}' % (b"{}," * 1_000_000), 2),
        (b'{"name": "a", "calls": [%b{}]}' % (b"{}," * 500_000), 2),
        (b'{"name": "a", "calls": [{"turn": %b}]}' % (b"9" * 5000), 2),
        (build_trace("a", build_reads("9999999| x")), 0),
        (build_trace("a", build_reads("1| x" + "\n." * 7000)), 2),
        (
            build_trace(
                "a",
                [
                    (
                        0,
                        "edit_file",
                        {"path": "a", "old_text": "x", "new_text": "xx", "replace_all": True},
                        "",
                        False,
                    )
                ]
                * 99,
            ),
            2,
        ),
    ],
    ids=["3 MB of calls", "bad calls", "long integer", "far lines", "many lines", "doubling"],
)
def test_odd_input_gives_a_result_or_an_error_within_1_gb(tmp_path, data, code):
    (tmp_path / "trace").write_bytes(data)
    result = subprocess.run(
        [sys.executable, "-m", "nanobot_dreamguard", "audit", tmp_path / "trace"],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
    )
    assert (result.returncode, b"Traceback" in result.stderr) == (code, False)
