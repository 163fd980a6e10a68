"""The demo's scripted model, with chats, faults and three wire formats."""

import json
import re
import time
from dataclasses import dataclass, field
from itertools import chain

from nanobot_dreamguard.demo import model as demo
from nanobot_dreamguard.demo.scripts import HISTORY, MEMORY, append_text, call_tool, read_file
from nanobot_dreamguard.integration.dialect import READ_TOOL, WRITE_TOOLS
from testbed import thinking, wire

_TOKEN = re.compile(r"[A-Za-z]{1,8}|\d{1,3}|[^\w\s]{1,3}|\w")


@dataclass(frozen=True)
class ScriptedReply(demo.Reply):
    finish: str | None = None
    status: int = 200
    think: float = 0  # seconds of streamed reasoning before the reply; with a status, Retry-After
    drop: bool = False  # close the connection in mid-stream
    babble: str | None = None  # the delta field in which to repeat a syllable for 8,000 tokens
    tokens: int | None = None  # usage to report, in place of the estimate


def count_tokens(value):
    """Count words and punctuation as a subword tokenizer would, not bytes as the guard does."""
    return len(_TOKEN.findall(json.dumps(value, ensure_ascii=False)))


def combine_calls(*replies):
    """Their calls in one parallel batch."""
    return ScriptedReply(calls=tuple(call for reply in replies for call in reply.calls))


def modify_reply(reply, **changes):
    return ScriptedReply(**{**vars(reply), **changes})


@dataclass
class RecordedConversation(demo.Conversation):
    summaries: int = 0
    replies: object = field(default=None, repr=False)

    @property
    def is_hinted(self):
        return "[dreamguard]" in self.last

    @property
    def cost(self):
        return len(self.requests) + self.summaries


def _stream_babble(model, field_name):
    model.babbled_tokens.append(0)
    index = len(model.babbled_tokens) - 1
    text = "lala" * 10
    delta = {field_name: text}
    if field_name == "arguments":
        delta = {"tool_calls": [{"index": 0, "function": {"name": "exec", "arguments": text}}]}
    for _ in range(800):
        model.babbled_tokens[index] += 10
        yield {"choices": [{"index": 0, "delta": delta}]}
        time.sleep(0.005)


def pass_evaluation(conversation):
    """Save every marked fact of the evaluation's records."""
    if "Read lines" in conversation.prompt:
        yield read_file(HISTORY)
    text = conversation.last.rpartition("## Conversation History")[2]
    facts = re.findall(r"\[(?:permanent|durable)\] ([^.]*\.)", text)
    yield append_text(MEMORY, "".join(f"- {fact}\n" for fact in facts))


class WireHandler(demo.Handler):
    protocol_version = "HTTP/1.1"  # so that a dropped stream is not taken for a whole one

    def respond(self, request, tokens):
        if self.model.has_tokenizer:
            tokens = count_tokens(request)
        model, wire_format = self.model, self.path.rpartition("/")[2]
        if model.window:
            tokens = model.cut_as_ollama(request, tokens)
        model.raw_requests.append(request)
        signature = None
        try:
            reply = modify_reply(model.answer(wire.to_chat_format(wire_format, request), tokens))
            if model.binds_thinking:
                signature = thinking.sign_prefix(request)
                model.verified_signatures += thinking.verify_signatures(request)
                assert all(model.verified_signatures), "the prefix of a thinking block changed"
        except Exception as error:  # an assertion in a script, which the test must not miss
            model.errors.append(error)
            reply = ScriptedReply("The script failed.", status=401)
        if reply.status != 200:
            self.send_response(reply.status)
            self.send_header("Connection", "close")
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", str(reply.think or 0.01))
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": reply.text}}).encode())
        elif wire_format in wire.EVENTS:
            self.stream(wire.EVENTS[wire_format](reply, tokens, signature))
        else:
            usage = model.usage(reply.tokens or tokens)
            first, last = _build_chunks(reply, usage, model.call_id())
            preamble = (
                _stream_babble(model, reply.babble)
                if reply.babble
                else _stream_reasoning(reply.think)
            )
            self.stream(chain(preamble, [first, None if reply.drop else last]))

    def stream(self, events):
        """A None drops the connection."""
        self.send_response(200)
        self.send_header("Connection", "close")
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            if event is None:
                return
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")


def _build_chunks(reply, usage, call_id):
    """Arguments that are a string are sent as they are."""
    first, last = demo.build_chunks(reply, usage)
    for number, (_, args) in enumerate(reply.calls):
        call = first["choices"][0]["delta"]["tool_calls"][number]
        if call_id:
            call["id"] = f"{call_id}_{number}"
        if isinstance(args, str):
            call["function"]["arguments"] = args
    if reply.finish:
        last["choices"][0]["finish_reason"] = reply.finish
    return first, last


def _stream_reasoning(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield {"choices": [{"index": 0, "delta": {"reasoning_content": "hmm "}}]}
        time.sleep(0.05)


class Model(demo.ScriptedModel):
    """Plays `script` to Dream and `chat_script` to all else."""

    handler = WireHandler

    def __init__(self):
        super().__init__()
        self.errors = []
        self.has_tokenizer = True  # or else it counts bytes, which takes no time
        self.reset()

    def __exit__(self, *_):
        super().__exit__()
        self.check()

    def reset(self):
        self.script = self.chat_script = lambda _: ()
        self.without_tools = ScriptedReply("Out of turns.")
        self.summary = ScriptedReply("Summary: the task is under way.")
        self.usage, self.call_id = demo.build_usage, lambda: None
        self.dreams, self.chats, self.probes = [], [], 0
        self.summarised = []
        self.babbled_tokens = []  # for each such reply, until the client hung up
        self.evaluator_requests = 0
        self.evaluation_script = pass_evaluation
        self.evaluations = []
        self.raw_requests = []
        self.binds_thinking = False
        self.verified_signatures = []
        self.window = None
        self.cut = False  # the last prompt

    def cut_as_ollama(self, request, tokens):
        """The tokens left once the oldest messages are dropped, else half the window plus two."""
        self.cut = tokens > self.window
        for message in request["messages"][1:-1]:
            if tokens > self.window:
                tokens -= count_tokens(message)
        return tokens if tokens <= self.window else self.window // 2 + 2

    def check(self):
        """Raise what a script raised."""
        errors, self.errors = self.errors, []
        if errors:
            raise errors[0]

    @property
    def requests(self):
        """Dream's, so far."""
        return sum(dream.cost for dream in self.dreams) + self.probes

    @property
    def tokens(self):
        return sum(dream.tokens for dream in self.dreams)

    def answer(self, request, tokens):
        tools = {tool["function"]["name"] for tool in request.get("tools") or ()}
        messages = request["messages"]
        if len(messages) == 1 and not tools:
            self.probes += 1
            return self.without_tools
        is_dream = (
            tools <= {READ_TOOL, *WRITE_TOOLS} if tools else "running Dream" in str(messages[:2])
        )
        known, script = (self.dreams, self.script) if is_dream else (self.chats, self.chat_script)
        if is_dream and "built with Eleventy" in str(messages[0]):  # a note of the evaluation
            known, script = self.evaluations, self.evaluation_script
        if "evaluate_notification" in tools:
            self.evaluator_requests += 1
            return call_tool("evaluate_notification", should_notify=False, reason="Routine.")
        if "Create a compact replacement checkpoint" in str(messages[-1]["content"]):
            self.summarised.append(request)
            known = known or self.dreams or [RecordedConversation()]
            known[-1].summaries += 1
            known[-1].tokens += tokens
            return self.summary
        if is_dream:
            fresh = tools and all(message["role"] != "assistant" for message in messages)
        else:
            fresh = messages[-1]["role"] == "user"
        if fresh:
            known.append(conversation := RecordedConversation([request]))
            conversation.replies = iter(script(conversation))
        else:  # chats can run side by side, each with its own last word from the user
            same = (
                c for c in reversed(known) if is_dream or c.requests[0]["messages"][-1] in messages
            )
            conversation = next(same, known[-1])
            conversation.requests.append(request)
        conversation.tokens += tokens
        return next(conversation.replies, ScriptedReply("Done.")) if tools else self.without_tools
