"""One OpenTelemetry span for each run, if the `otel` extra is installed. Spans hold no text."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

lazy from opentelemetry import trace

from nanobot_dreamguard import __version__

#: A message or a job's name is free text, and `kept` is a path on this machine.
_OMITTED_FIELDS = frozenset({"v", "time", "event", "message", "job", "kept"})


@dataclass
class _RunSpan:
    span: Any
    input_tokens: int = 0
    output_tokens: int = 0


_SPANS: dict[object, _RunSpan] = {}  # by run id


@cache
def is_tracing_available() -> bool:
    return bool(find_spec("opentelemetry") and find_spec("opentelemetry.trace"))


@contextmanager
def trace_run(run_id: str, kind: str, model: str) -> Iterator[None]:
    if not is_tracing_available():
        yield
        return
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": kind,
        "gen_ai.request.model": model,
        "dreamguard.run": run_id,
    }
    span = trace.get_tracer(__package__, __version__).start_span(
        f"invoke_agent {kind}", attributes=attributes
    )
    run = _SPANS[run_id] = _RunSpan(span)
    try:
        yield
    finally:
        del _SPANS[run_id]
        span.set_attribute("gen_ai.usage.input_tokens", run.input_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", run.output_tokens)
        span.end()


def add_span_usage(run_id: str, input_tokens: int, output_tokens: int) -> None:
    if run := _SPANS.get(run_id):
        run.input_tokens += input_tokens
        run.output_tokens += output_tokens


def add_span_event(event: Mapping[str, Any]) -> None:
    if run := _SPANS.get(event.get("run")):
        fields = {key: value for key, value in event.items() if key not in _OMITTED_FIELDS}
        run.span.add_event(event["event"], json.loads(json.dumps(fields)))  # enums become strings
        if (event.get("outcome") == "failed" and "attempts" in event) or event.get("stopped"):
            run.span.set_status(trace.StatusCode.ERROR, str(event.get("cause")))
