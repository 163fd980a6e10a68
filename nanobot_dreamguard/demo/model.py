"""A scripted model behind an OpenAI-compatible endpoint on loopback."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

type Json = dict[str, Any]


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: tuple[tuple[str, Json], ...] = ()


@dataclass
class Conversation:
    """One context as the model sees it: for Dream, one attempt."""

    requests: list[Json] = field(default_factory=list)
    tokens: int = 0

    @property
    def model(self) -> str:
        return str(self.requests[0]["model"])

    @property
    def prompt(self) -> str:
        return str(self.requests[0]["messages"][-1]["content"])

    @property
    def last(self) -> str:
        """The latest message: usually a tool result."""
        return str(self.requests[-1]["messages"][-1]["content"])


#: Yields a reply for each request of one conversation. When it ends, the model says "Done."
type Script = Callable[[Conversation], Iterable[Reply]]


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def __init__(self, model: Any, *args: Any) -> None:
        self.model = model
        super().__init__(*args)

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with suppress(ConnectionError):  # the guard hangs up on a stalled reply
            self.respond(json.loads(body), len(body) // 4)

    def respond(self, request: Json, tokens: int) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for chunk in build_chunks(self.model.answer(request, tokens), build_usage(tokens)):
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


def build_usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}


def build_tool_calls(reply: Reply) -> list[Json]:
    functions = ({"name": name, "arguments": json.dumps(args)} for name, args in reply.calls)
    return [
        {"index": n, "id": f"{time.monotonic_ns()}_{n}", "type": "function", "function": function}
        for n, function in enumerate(functions)
    ]


def build_chunks(reply: Reply, usage: Json) -> Iterator[Json]:
    delta = {
        "role": "assistant",
        "content": reply.text,
        "tool_calls": build_tool_calls(reply) or None,
    }
    yield {"choices": [{"index": 0, "delta": delta}]}
    finish = "tool_calls" if reply.calls else "stop"
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": usage}


class ScriptedModel:
    """It counts four bytes as a token."""

    handler = Handler

    def __init__(self, script: Script = lambda _: ()) -> None:
        self.script = script
        self.dreams: list[Conversation] = []
        self._replies: Iterator[Reply] = iter(())
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *a: self.handler(self, *a))
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def requests(self) -> int:
        return sum(len(dream.requests) for dream in self.dreams)

    def answer(self, request: Json, tokens: int) -> Reply:
        if all(message["role"] != "assistant" for message in request["messages"]):
            self.dreams.append(Conversation([request]))
            self._replies = iter(self.script(self.dreams[-1]))
        else:
            self.dreams[-1].requests.append(request)
        self.dreams[-1].tokens += tokens
        return next(self._replies, Reply("Done.")) if request.get("tools") else Reply("Done.")
