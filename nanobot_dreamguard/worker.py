"""Runs the blocking steps of a Dream in one thread, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# One thread, since each keeps the memory of its largest job: asyncio's six held 20 MB more.
_WORKER = ThreadPoolExecutor(1, "dreamguard")
_MIN_THREADED_CHARS = 20_000


async def run_in_worker[T](function: Callable[..., T], *args: object) -> T:
    """Run a step of a Dream in a thread, since chat shares the event loop.

    A cancellation is raised only once the work is done, so two steps never overlap.
    """
    future = asyncio.get_running_loop().run_in_executor(_WORKER, function, *args)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from future.exception()
    return future.result()


async def run_in_worker_if_large[T](size: int, function: Callable[..., T], *args: object) -> T:
    """Use the worker only if `size` characters take longer than a thread switch."""
    return await run_in_worker(function, *args) if size > _MIN_THREADED_CHARS else function(*args)
