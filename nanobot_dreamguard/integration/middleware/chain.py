"""Calls a list of middleware so that a fault in one never breaks nanobot's own call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nanobot_dreamguard.integration.middleware.base import AbortError, CallNext, Middleware

type FaultHandler = Callable[[Exception], None]


def find_overrides(middleware: Sequence[Middleware], name: str) -> list[Any]:
    """Return the bound methods called `name` that differ from the default."""
    default = getattr(Middleware, name)
    return [getattr(item, name) for item in middleware if getattr(type(item), name) is not default]


def build_chain(methods: Sequence[Any], target: CallNext[Any], on_fault: FaultHandler) -> Any:
    """Nest `wrap_*` methods around `target`, with the first outermost."""
    for method in reversed(methods):
        target = partial(_call_isolated, method, target, on_fault)
    return target


async def _call_isolated(
    method: Any, call_next: CallNext[Any], on_fault: FaultHandler, value: Any
) -> Any:
    """If `method` itself raises, return or raise what `call_next` alone would have."""
    results: list[Any] = []
    errors: list[Exception] = []

    async def call_and_record(argument: Any) -> Any:
        try:
            results.append(await call_next(argument))
        except Exception as error:
            errors.append(error)
            raise
        return results[-1]

    try:
        return await method(value, call_and_record)
    except AbortError:
        raise
    except Exception as error:
        if error in errors:
            raise
        on_fault(error)
        if errors:
            raise errors[-1] from None
    finally:
        errors.clear()  # a traceback refers back to this frame
    return results[-1] if results else await call_next(value)
