"""Runs the migrations that need no decision from the operator."""

from collections.abc import Callable, Iterator
from copy import replace

from nanobot_dreamguard.storage.state_store import StateStore
lazy from nanobot_dreamguard.admin.migrations.forgotten_facts import remove_forgotten_facts

RECALL_REMOVED = (
    "Chat is no longer given the facts that wait for Dream. They stay in the history, and are "
    "saved when a model can do Dream. Run `dreamguard status` for the next step, and "
    "`dreamguard waiting` to list them."
)


def migrate_data(store: StateStore) -> None:
    """Raises `filelock.Timeout` while another process runs Dream."""
    if store.paths.forgotten.exists():
        with store.acquire_lock():
            remove_forgotten_facts(store)


def take_upgrade_notices(store: StateStore) -> Iterator[Callable[[object], str]]:
    """Yield each notice about the upgrade once."""
    if store.read().was_recalling:
        with store.acquire_lock() as state:
            store.write(replace(state, was_recalling=False))
        yield lambda _: RECALL_REMOVED
