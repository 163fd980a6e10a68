"""A real `nanobot gateway` in a scratch home, talking only to loopback."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from tenacity import retry, retry_if_exception_type, stop_after_attempt
from websockets.sync.client import connect
from websockets.sync.connection import Connection

from nanobot_dreamguard.demo.scripts import HISTORY
from nanobot_dreamguard.event_log import read_events
from nanobot_dreamguard.events import StoredEvent
from nanobot_dreamguard.files import write_atomic

NANOBOT = ("-m", "nanobot_dreamguard.demo.offline")


@retry(retry=retry_if_exception_type(OSError), stop=stop_after_attempt(50), reraise=True)
def _reserve_port(reservations: ExitStack) -> int:
    """Return a free TCP port below the ephemeral range, so that no outgoing socket takes it.

    A UDP socket with the same number keeps other scratch gateways from choosing it.
    """
    address = ("127.0.0.1", random.randrange(10_000, 32_000))
    reservations.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(address)
    socket.create_server(address).close()
    return address[1]


class Gateway:
    """Edit `config` and call `save_config`, before or after `start`."""

    def __init__(self, home: Path, model_url: str) -> None:
        self.home = home.resolve()
        self.config_path = self.home / ".nanobot" / "config.json"
        self.workspace = self.home / ".nanobot" / "workspace"
        self.process: subprocess.Popen[bytes] | None = None
        self._chat: Connection | None = None
        self._connection = ExitStack()
        self._reservations = ExitStack()
        inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("NANOBOT_")}
        home_vars = dict.fromkeys(("HOME", "USERPROFILE"), str(self.home))
        self.env = {**inherited, **home_vars, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        self.python = [sys.executable]
        self.defaults: dict[str, Any] = {"model": "weak", "provider": "custom", "dream": {}}
        self.config: dict[str, Any] = {
            "agents": {"defaults": self.defaults},
            "modelPresets": {"strong": {"model": "strong", "provider": "custom"}},
            "providers": {"custom": {"apiKey": "none", "apiBase": model_url}},
            "gateway": {
                "host": "127.0.0.1",
                "port": _reserve_port(self._reservations),
                "heartbeat": {"enabled": False},
            },
            "channels": {
                "websocket": {
                    "enabled": True,
                    "port": _reserve_port(self._reservations),
                    "websocketRequiresToken": False,
                    "streaming": False,
                }
            },
        }
        self.save_config()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._reservations.close()

    def save_config(self) -> None:
        write_atomic(self.config_path, json.dumps(self.config, indent=2).encode())

    def configure_guard(self, **settings: object) -> None:
        self.config["channels"]["dreamguard"] = {"enabled": True, **settings}
        self.save_config()

    def write(self, path: str, text: str) -> None:
        (self.workspace / path).parent.mkdir(parents=True, exist_ok=True)
        (self.workspace / path).write_bytes(text.encode())

    def read(self, path: str) -> str:
        return (self.workspace / path).read_bytes().decode()

    def set_history(self, contents: Iterable[str], **fields: str) -> None:
        records = (
            {"cursor": cursor, "timestamp": "2027-01-01 10:00", "content": content, **fields}
            for cursor, content in enumerate(contents, 1)
        )
        self.write(HISTORY, "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records))

    def start(self) -> None:
        with (self.home / "gateway.log").open("ab") as log:
            self.process = subprocess.Popen(
                [*self.python, *NANOBOT, "gateway"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                cwd=self.home,
            )
        self._chat = self.wait_until(self._connect)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        self._connection.close()

    def wait_until[T](self, predicate: Callable[[], T | None], seconds: float = 90) -> T:
        deadline = time.monotonic() + seconds
        while not (value := predicate()):
            if time.monotonic() > deadline or (self.process and self.process.poll() is not None):
                raise RuntimeError(f"the gateway died or took too long:\n{self.log[-1500:]}")
            time.sleep(0.01)
        return value

    @property
    def log(self) -> str:
        return (self.home / "gateway.log").read_text(encoding="utf-8", errors="replace")

    def read_events(self, name: str = "") -> list[StoredEvent]:
        files = self.config_path.parent.glob("dreamguard/*/events.jsonl")
        events = (event for file in files for event in reversed([*read_events(file)]))
        return [event for event in events if event["event"].startswith(f"dreamguard.{name}")]

    def send(self, text: str) -> None:
        assert self._chat is not None
        self._chat.send(text)

    def receive_message(self, seconds: float = 90) -> str:
        """Return the text of the next chat message."""
        assert self._chat is not None
        while True:
            frame = json.loads(self._chat.recv(seconds))
            if frame.get("event") == "message" and not frame.get("kind"):
                return str(frame["text"])

    def send_dream(self, seconds: float = 90) -> str:
        """Send `/dream` and return nanobot's report on the run."""
        self.send("/dream")
        while not (text := self.receive_message(seconds)).startswith("Dream "):
            pass
        return text

    def _connect(self) -> Connection | None:
        port = self.config["channels"]["websocket"]["port"]
        with suppress(OSError):
            chat = connect(f"ws://127.0.0.1:{port}/?client_id=demo", proxy=None, max_queue=None)
            return self._connection.enter_context(chat)
        return None
