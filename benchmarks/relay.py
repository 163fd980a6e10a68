"""Sits between nanobot and a small local model whose chat template mishandles tool calls.

Such templates leave earlier calls out of the conversation, and the server passes new ones on as
text. The relay writes earlier calls in the model's own format, and reads new ones from its reply.
"""

import hashlib
import json
import re
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from testbed.model import Model, ScriptedReply

FORMATS = {
    "granite": lambda calls: "<|tool_call|>" + json.dumps(calls),
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{json.dumps(c)}\n</tool_call>" for c in calls),
}

_SCRATCH_HOME = re.compile(rb"dreamguard-\w{8}")  # of an evaluation, which differs in each run


class Relay(Model):
    """Replies are cache_path by prompt, so a stock and a guarded run share those that they can."""

    def __init__(self, upstream, call_format, cache):
        super().__init__()
        self._upstream, self._format_calls, self._cache = upstream, FORMATS[call_format], cache
        self.token_counts = []  # the tokens of each request
        cache.mkdir(parents=True, exist_ok=True)

    def answer(self, request, tokens):
        body = {key: request[key] for key in ("model", "max_tokens", "tools") if key in request}
        body |= {"temperature": request.get("temperature", 0.1), "seed": 0}
        data = json.dumps(
            {**body, "messages": [*map(self._flatten_message, request["messages"])]}
        ).encode()
        cache_path = self._cache / hashlib.sha256(_SCRATCH_HOME.sub(b"", data)).hexdigest()
        if not cache_path.exists():
            headers = {"Content-Type": "application/json"}
            try:
                with urlopen(
                    Request(f"{self._upstream}/chat/completions", data, headers)
                ) as response:
                    cache_path.write_bytes(response.read())
            except HTTPError as error:
                return ScriptedReply(error.read().decode(), status=error.code)
        completion = json.loads(cache_path.read_bytes())
        (choice,), token_count = completion["choices"], completion["usage"]["total_tokens"]
        self.token_counts.append(token_count)
        text, parsed = choice["message"]["content"] or "", choice["message"].get("tool_calls") or ()
        if calls := _parse_calls([call["function"] for call in parsed], text):
            return ScriptedReply(calls=calls, tokens=token_count)
        return ScriptedReply(text, finish=choice["finish_reason"], tokens=token_count)

    def _flatten_message(self, message):
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [{"name": c["name"], "arguments": json.loads(c["arguments"])} for c in calls]
        return {
            "role": message["role"],
            "content": self._format_calls(calls) if calls else message["content"] or "",
        }


def _parse_calls(calls, text):
    with suppress(TypeError, ValueError, KeyError):
        for part in re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL) or [text]:
            parsed_calls = (
                [] if calls and part is text else json.loads(part.removeprefix("<|tool_call|>"))
            )
            calls = [*calls, *(parsed_calls if isinstance(parsed_calls, list) else [parsed_calls])]
        return tuple((call["name"], call["arguments"]) for call in calls)
    return ()
