"""A real `nanobot gateway` process in a scratch home. Only the model is scripted."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from unittest.mock import patch

from dulwich.object_store import iter_tree_contents
from dulwich.repo import Repo
from typer.testing import CliRunner
from websockets.sync.client import connect

from nanobot_dreamguard.cli.app import app
from nanobot_dreamguard.demo.gateway import Gateway
from nanobot_dreamguard.demo.scripts import HISTORY, save_facts
from nanobot_dreamguard.history.records import read_cursor
from nanobot_dreamguard.integration.config import load_config_file
from nanobot_dreamguard.integration.dialect import READS_HISTORY
from nanobot_dreamguard.storage.evaluations import EvaluationOutcome, record_evaluation
from nanobot_dreamguard.storage.paths import StatePaths
from testbed.scenarios import seed_workspace

_RUN_MODULE = """
import runpy, sys
del sys.argv[:2]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


class Chat:
    """A new conversation on the WebSocket channel."""

    def __init__(self, bot, webui):
        address = f"127.0.0.1:{bot.config['channels']['websocket']['port']}"
        socket = connect(f"ws://{address}/?client_id=test", proxy=None, max_queue=None)
        self._socket = bot._connection.enter_context(socket)
        frame = json.loads(socket.recv(30))
        self._id = frame["chat_id"]
        self._model = bot.model
        self._webui = webui
        self.key = f"websocket:{self._id}"

    def send(self, text):
        envelope = {"type": "message", "chat_id": self._id, "content": text, "webui": True}
        self._socket.send(json.dumps(envelope) if self._webui else text)

    def ask(self, text, seconds=60):
        self.send(text)
        return self.receive_message(seconds)

    def receive_message(self, seconds=45):
        while True:
            frame = json.loads(self._socket.recv(seconds))
            if frame.get("event") == "message" and not frame.get("kind"):
                return frame["text"]

    def drain_messages(self):
        with suppress(TimeoutError):
            while True:
                self.receive_message(0.2)

    def get_prompt_for(self, text):
        """All that the model is sent in the last request of this turn."""
        earlier = len(self._model.chats)
        self.ask(text)
        conversation = next(c for c in self._model.chats[earlier:] if c.requests[0].get("tools"))
        return json.dumps(conversation.requests[-1]["messages"])


class Bot(Gateway):
    def __init__(self, home, model):
        super().__init__(home, model.url)
        self.model = model
        self.reset()

    def reset(self, records=3):
        seed_workspace(self, records)
        self.configure_guard()
        for pattern in ("dreamguard/*/state.json", "dreamguard-trials.jsonl"):
            for path in self.config_path.parent.glob(pattern):
                path.unlink()
        self.model.reset()
        self.model.script = save_facts

    def trust_model(self, model="weak", outcome=EvaluationOutcome.PASSED):
        """Record an evaluation, which saves the time of running one."""
        record_evaluation(StatePaths(self.workspace, self.config_path.parent, ""), model, outcome)

    def distrust_model(self, model="weak"):
        self.trust_model(model, EvaluationOutcome.FAILED)

    def open_chat(self, *, webui=False):
        return Chat(self, webui)

    def reconnect(self):
        """Close every chat and open a new default one, so that no earlier message can arrive."""
        self._connection.close()
        self._chat = self.wait_until(self._connect)

    def clear_state(self):
        """Empty the state directory, as far as a running gateway allows."""
        for path in self.state_directory.iterdir():
            if path.name != "processes":
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def run_dream(self, script):
        """Run `/dream` and return the run's `finished` event, if the guard is on."""
        self.model.script = script
        if not (READS_HISTORY or load_config_file(self.config_path).settings.is_enforcing):
            time.sleep(1 - time.time() % 1)  # 0.3.5 gives Dreams in the same second one session
        self.report = self.send_dream()
        self.model.check()
        return next(reversed(self.read_events("finished")), None)

    def schedule_dream(self):
        self.defaults["dream"]["cron"] = "* * * * * *"
        self.save_config()

    def await_scheduled_run(self, *contents):
        """Add records to the history, and return the next `finished` event."""
        before = len(self.read_events("finished"))
        self.append_history(*contents)
        return self.wait_until(lambda: self.read_events("finished")[before:])[0]

    def append_history(self, *contents, **fields):
        first = len(self.read(HISTORY).splitlines()) + 1
        records = (
            {"cursor": n, "timestamp": "2027-01-02 10:00", "content": content, **fields}
            for n, content in enumerate(contents, first)
        )
        lines = (json.dumps(record) + "\n" for record in records)
        with (self.workspace / HISTORY).open("a") as file:
            file.write("".join(lines))

    def drain_messages(self):
        """Discard chat messages until none has come for a moment."""
        with suppress(TimeoutError):
            while True:
                self.receive_message(0.5)

    def wait_until(self, predicate, seconds=45):
        return super().wait_until(predicate, seconds)

    def stop(self):
        self.process.terminate()
        self.process.wait(60)
        self.kill()

    def use_wire_format(self, wire_format):
        """Use Anthropic's `messages` or OpenAI's `responses` format. Call it before `start`."""
        provider = {"apiKey": "none", "apiBase": self.model.url}
        if wire_format == "responses":
            new = {"api": {"supportedApis": ["responses"]}}
            provider |= new if READS_HISTORY else {"apiType": "responses"}
        self.defaults["provider"] = name = "openai" if wire_format == "responses" else "anthropic"
        self.config["providers"][name] = provider
        self.save_config()

    @property
    def cursor(self):
        return read_cursor(self.workspace)

    @property
    def state_directory(self):
        (directory,) = self.config_path.parent.glob("dreamguard/*")
        return directory

    def read_memory_files(self):
        """Everything that Dream may write."""
        roots = [self.workspace / name for name in ("skills", "memory/wiki")]
        paths = [self.workspace / name for name in ("SOUL.md", "USER.md", "memory/MEMORY.md")]
        paths += [path for root in roots for path in (root, *root.rglob("*")) if path.exists()]
        return {path: path.read_bytes() if path.is_file() else None for path in paths}

    def read_git_history(self):
        """Every version of every file in the memory's git history."""
        with Repo(str(self.workspace)) as repo:
            trees = [entry.commit.tree for entry in repo.get_walker()]
            files = [file for tree in trees for file in iter_tree_contents(repo.object_store, tree)]
            return b"".join(repo[file.sha].data for file in files).decode(errors="replace")

    def run_python(self, *args, **options):
        options = {"env": self.env, "cwd": self.home, **options}
        return subprocess.run([*self.python, *args], capture_output=True, text=True, **options)

    def run_command(self, *args, **options):
        """Run `dreamguard` as a process."""
        result = self.run_python("-m", "nanobot_dreamguard", *map(str, args), **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def run_cli(self, *args, input=None):
        """Run `dreamguard` in this process, which is quicker."""
        with patch.dict("os.environ", self.env, clear=True):
            words = [*map(str, args)]
            result = CliRunner().invoke(app, words, input, catch_exceptions=False)
        return subprocess.CompletedProcess(args, result.exit_code, result.stdout, result.stderr)

    def get_status(self):
        result = self.run_cli("status", "--json")
        return result.returncode, json.loads(result.stdout)

    def edit_state(self, change):
        path = self.state_directory / "state.json"
        state = json.loads(path.read_text())
        change(state)
        path.write_text(json.dumps(state))

    def inject_code(self, code):
        """Run `code` before the `-m MODULE` of every process that this home starts.

        Not from `sitecustomize`: pydantic cannot build a model while Python is still starting.
        """
        launcher = self.home / "launcher.py"
        launcher.write_text(f"{code}\n{_RUN_MODULE}")
        self.python = [sys.executable, launcher]
