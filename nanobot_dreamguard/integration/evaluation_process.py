"""Runs a model evaluation in a subprocess, since it points nanobot at a scratch home.

The request goes to standard input. Each line of standard output is one priced `Request`, as a JSON
array, and the last is the `EvaluationScore`.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.pricing import Request
from nanobot_dreamguard.storage.evaluations import EvaluationOutcome

MAX_EVALUATION_TOKENS = 150_000
_TIMEOUT_SECONDS = 30 * 60
_MODULE = "nanobot_dreamguard.diagnostics.model_evaluation"


class EvaluationRequest(BaseModel):
    config_path: Path
    data_directory: Path
    preset: str | None = None  # by default, Dream's
    model: str | None = None  # the preset's own model by default, or one of `fallbackModels`
    inline: bool = False  # put the records in the prompt from the first attempt on
    stall_minutes: float = 15


class EvaluationScore(BaseModel):
    """The field names are those of `dreamguard try --json`."""

    outcome: EvaluationOutcome = EvaluationOutcome.UNFINISHED
    verdict: str = "the evaluation timed out or crashed."
    model: str = ""
    facts: int = 0
    saved: int = 0
    pending: int = 0
    notes: int = 0
    erased: int = 0
    refused: int = 0
    failures: list[Cause] = []  # of each attempt that did not commit
    runs: int = 1
    seconds: float = 0


class EvaluationProcess:
    def __init__(self, request: EvaluationRequest, on_request: Callable[[Request], None]) -> None:
        self.requests: list[Request] = []
        self._request = request
        self._on_request = on_request
        self._process: asyncio.subprocess.Process | None = None

    def kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def evaluate_model(self) -> EvaluationScore:
        with tempfile.TemporaryDirectory(prefix="dreamguard-", ignore_cleanup_errors=True) as home:
            pipe = subprocess.PIPE
            command = [sys.executable, "-P", "-m", _MODULE, home]
            process = self._process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
            )
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    return await self._read_score(process)
            except TimeoutError:
                return EvaluationScore()
            finally:
                self.kill()
                await process.wait()

    async def _read_score(self, process: asyncio.subprocess.Process) -> EvaluationScore:
        assert process.stdin and process.stdout
        process.stdin.write(self._request.model_dump_json().encode())
        process.stdin.close()
        async for line in process.stdout:
            if line.startswith(b'{"outcome"'):
                return EvaluationScore.model_validate_json(line)
            if line.startswith(b'["'):
                self.requests.append(tuple(json.loads(line)))
                self._on_request(self.requests[-1])
        return EvaluationScore()
