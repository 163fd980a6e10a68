"""Trace files: JSON lines, one run of any tool-calling agent a line, plain or gzip."""

import gzip
import json
import zlib
from collections.abc import Iterator
from io import TextIOWrapper
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from nanobot_dreamguard.detection.tool_calls import ToolCall

MAX_LINE_CHARS = 32_000_000  # characters
MAX_TOTAL_CHARS = 256_000_000
MAX_CALLS = 20_000  # in one run
MAX_RUNS = 100_000
_MAX_VALUES = 2_000_000  # in one line; as Python objects they take up to 100 bytes each


class TraceError(Exception):
    """Its message is for the user, and quotes nothing from the file."""


class _TraceCall(BaseModel, defer_build=True):
    turn: int
    tool: str
    args: Any
    result: str
    error: bool = False


class _TraceRun(BaseModel, coerce_numbers_to_str=True, defer_build=True):
    name: str
    calls: Annotated[list[_TraceCall], Field(fail_fast=True, max_length=MAX_CALLS)]


def read_traces(path: Path) -> Iterator[tuple[str, list[list[ToolCall]]]]:
    """Yield each run's name and its calls, grouped by turn."""
    line_number = total_chars = 0
    try:
        if path.stat().st_size > MAX_TOTAL_CHARS:
            raise TraceError(f"{path} is over the limit of {MAX_TOTAL_CHARS // 10**6} MB.")
        with path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            source = TextIOWrapper(data, encoding="utf-8-sig")
            while line := source.readline(MAX_LINE_CHARS + 1):
                line_number += 1
                total_chars += len(line)
                if len(line) > MAX_LINE_CHARS or total_chars > MAX_TOTAL_CHARS:
                    limits = f"{MAX_LINE_CHARS // 10**6} MB a line and "
                    limits += f"{MAX_TOTAL_CHARS // 10**6} MB in all"
                    raise TraceError(f"{path}, line {line_number}: over the limits of {limits}.")
                if line_number > MAX_RUNS or sum(map(line.count, ",[{")) > _MAX_VALUES:
                    limits = f"{MAX_RUNS:,} lines and {_MAX_VALUES:,} commas and brackets a line"
                    raise TraceError(f"{path}, line {line_number}: over the limits of {limits}.")
                if line.strip():
                    run = _TraceRun.model_validate(json.loads(line))
                    turns = groupby(run.calls, key=lambda call: call.turn)
                    yield run.name, [[_to_tool_call(call) for call in turn] for _, turn in turns]
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        problem = f"{field}: {first['msg']}" if field else "not a JSON object"
        raise TraceError(f"{path}, line {line_number}: {problem}.") from None
    except json.JSONDecodeError as error:
        problem = f"not JSON ({error.msg}, column {error.colno}); each line must hold one whole run"
        raise TraceError(f"{path}, line {line_number}: {problem}.") from None
    except UnicodeDecodeError:
        raise TraceError(f"{path} is not UTF-8; save it as UTF-8.") from None
    except ValueError:
        raise TraceError(f"{path}, line {line_number}: a number has too many digits.") from None
    except RecursionError:
        raise TraceError(f"{path}, line {line_number}: nested too deeply.") from None
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise TraceError(f"{path}: the gzip data is cut short or damaged.") from None
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from None


def _to_tool_call(call: _TraceCall) -> ToolCall:
    return ToolCall(call.tool, call.args, call.result, call.error)
