"""`scripts/install` and `scripts/uninstall`, with stand-ins that print their arguments."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

INSTALL = Path(__file__).parents[2] / "scripts" / "install"
RECEIPT = """
[tool]
requirements = [
    { name = "nanobot-ai", extras = ["api", "matrix"], specifier = "==0.3.5" },
    { name = "cowsay", specifier = "<7" },
    { name = "nanobot-dreamguard", directory = "/a/clone/that/is/gone" },
]
entrypoints = [{ name = "nanobot", from = "nanobot-ai" }]
"""
REPEATED = "got tool install --quiet nanobot-ai[api,matrix]==0.3.5 --with cowsay<7 --with stray"
PIPX = {"main_package": {"pinned": False}, "injected_packages": {"nanobot-dreamguard": {}}}
PACKAGES = [
    {"name": name, "version": "1", "url": "", "is_plugin": name in ("stray", "nanobot-dreamguard")}
    for name in ("stray", "nanobot-dreamguard", "nanobot-ai", "cowsay", "pip")
]
PYTHON = """#!/bin/sh
case "$2" in
  *version_info*) test ! -e "$HOME/old" ;;
  *distributions*) echo '%s' ;;
  *) echo "got $*" ;;
esac
"""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "bin").mkdir()
    python = PYTHON % json.dumps(PACKAGES)
    for name in ("nanobot", "python", "uv", "pipx"):
        program = tmp_path / "bin" / name
        program.write_text(python if name == "python" else '#!/bin/sh\necho "got $*"\n')
        program.chmod(0o755)
    (tmp_path / "guard.whl").touch()
    return tmp_path


def set_package_manager(tool, home):
    if tool == "uv":
        (home / "uv-receipt.toml").write_text(RECEIPT)
    elif tool == "pipx":
        (home / "pipx_metadata.json").write_text(json.dumps(PIPX))


def run_installer(home, *args, answer=""):
    env = {"HOME": str(home), "PATH": str(home / "bin")}
    command = [sys.executable, INSTALL, home / "guard.whl", *args]
    return subprocess.run(command, env=env, input=answer, capture_output=True, text=True)


def test_uv_is_told_the_users_extras_pin_and_packages_again(home):
    set_package_manager("uv", home)
    result = run_installer(home)
    kept = home / ".local/share/nanobot-dreamguard/guard.whl"
    assert f"{REPEATED} --with {kept} --with-executables-from" in result.stdout
    assert (result.returncode, kept.exists()) == (0, True)
    assert "`uv tool upgrade nanobot-ai`" in result.stdout


@pytest.mark.parametrize(("tool", "move"), [("uv", REPEATED), ("pipx", "got reinstall")])
def test_an_older_python_is_moved_only_if_the_user_agrees(home, tool, move):
    set_package_manager(tool, home)
    (home / "old").touch()
    declined = run_installer(home)
    assert (declined.returncode, "got" in declined.stdout) == (1, False)
    for agreed in (run_installer(home, answer="y\n"), run_installer(home, "--yes")):
        first = next(line for line in agreed.stdout.splitlines() if line.startswith("got"))
        assert first.startswith(move) and first.endswith("--python 3.15")
        assert "stray" in agreed.stdout


def test_a_venv_on_an_older_python_gets_the_commands_and_no_change(home):
    (home / "old").touch()
    before = set(home.rglob("*"))
    result = run_installer(home, "--yes")
    assert (result.returncode, set(home.rglob("*"))) == (1, before)
    assert f"python3.15 -m venv {home}-3.15" in result.stderr
    assert "  pip install cowsay nanobot-ai==1 stray==1\n" in result.stderr


@pytest.mark.parametrize(
    ("tool", "command"),
    [
        ("uv", f"{REPEATED}\n"),
        ("pipx", "nanobot-dreamguard --leave-deps\n"),
        ("pip", "got -m pip uninstall --quiet --yes nanobot-dreamguard\n"),
    ],
)
def test_removal_takes_out_the_guard_and_its_link_only(home, tool, command):
    set_package_manager(tool, home)
    (home / "bin/dreamguard").symlink_to("gone")
    result = run_installer(home, "--remove")
    assert (result.returncode, command in result.stdout) == (0, True)
    assert not (home / "bin/dreamguard").is_symlink()


def test_a_dangling_link_does_not_stop_an_install(home):
    (home / "bin/dreamguard").symlink_to("gone")
    assert run_installer(home).returncode == 0


def test_a_missing_nanobot_is_named(home):
    (home / "bin/nanobot").unlink()
    result = run_installer(home)
    assert (result.returncode, "nanobot is not on PATH" in result.stderr) == (1, True)


def test_the_launcher_of_nanobots_own_installer_leads_to_its_environment(home):
    python = home / "my venv/bin/python"
    python.parent.mkdir(parents=True)
    (home / "bin/python").rename(python)
    (home / "bin/nanobot").write_text(f'#!/bin/sh\nexec "{python}" -m nanobot "$@"\n')
    result = run_installer(home)
    assert (result.returncode, result.stderr) == (0, "")
    assert (home / "bin/dreamguard").readlink() == python.with_name("dreamguard")


def test_an_unknown_launcher_gets_a_message(home):
    (home / "bin/python").unlink()
    assert run_installer(home).stderr.startswith("Cannot tell which Python")
