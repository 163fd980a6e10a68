"""Every change that the guard makes to nanobot: one file for each patched class, and no policy.

A wrapper passes straight through unless the call belongs to a run that the guard follows. Our
code in it runs under `capture_internal_errors`, and nanobot's exceptions propagate unchanged.
"""

from functools import wraps
from typing import Any

from nanobot_dreamguard.integration.patches import (
    agent_loop,
    agent_runner,
    command_router,
    git_store,
    llm_provider,
    memory_archiver,
    memory_store,
    turn_delivery,
)

_PATCHES = (
    *agent_loop.PATCHES,
    *agent_runner.PATCHES,
    *command_router.PATCHES,
    *git_store.PATCHES,
    *llm_provider.PATCHES,
    *memory_archiver.PATCHES,
    *memory_store.PATCHES,
    *turn_delivery.PATCHES,
)
_ORIGINALS: dict[tuple[type, str], Any] = {}


def install_patches() -> None:
    """Safe to call twice."""
    for owner, name, wrap_method in _PATCHES:
        if (owner, name) not in _ORIGINALS:
            original = _ORIGINALS[owner, name] = getattr(owner, name)
            setattr(owner, name, wraps(original)(wrap_method(original)))


def uninstall_patches() -> None:
    """Safe to call twice."""
    while _ORIGINALS:
        (owner, name), original = _ORIGINALS.popitem()
        setattr(owner, name, original)
