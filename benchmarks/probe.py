"""Runs inside a gateway, and measures the longest delay of a 1 ms timer during each Dream."""

import asyncio
import gc
import json
import time
from functools import wraps
from pathlib import Path

from nanobot.agent.loop import AgentLoop

from nanobot_dreamguard.integration.patches import install_patches


async def _sample_lag(samples):
    while True:
        started_at = time.perf_counter()
        await asyncio.sleep(0.001)
        samples.append(time.perf_counter() - started_at)


def install_probe(is_guarded):
    if is_guarded:
        install_patches()  # first, so that the probe encloses the guard
    original = AgentLoop.process_direct

    @wraps(original)
    async def process_direct(*args, **kwargs):
        gc.freeze()  # a full collection of nanobot's heap takes over 100 ms, guarded or not
        samples = [0]
        sampler = asyncio.create_task(_sample_lag(samples))
        started_at = time.perf_counter()
        await asyncio.sleep(0)  # so that the sampler starts first
        try:
            return await original(*args, **kwargs)
        finally:
            sampler.cancel()
            results = {"lag": max(samples), "seconds": time.perf_counter() - started_at}
            (Path.home() / "probe.json").write_text(json.dumps(results))

    AgentLoop.process_direct = process_direct
