"""Finds the recent chats in nanobot's stored sessions, in the order that its heartbeat uses."""

import json
import sqlite3
from collections.abc import Collection
from contextlib import suppress

from nanobot_dreamguard.integration.config import LoadedConfig
from nanobot_dreamguard.integration.sessions import DATABASE, query_database
from nanobot_dreamguard.storage.paths import StatePaths

_UNIFIED_SESSION = "unified:default"  # on 0.3.5, one session for all channels


def list_recent_chats(paths: StatePaths, channels: Collection[str]) -> list[str]:
    """Return the address of each unarchived chat on these `channels`, the latest first."""
    with suppress(OSError, sqlite3.Error):
        keys = _read_keys_from_database(paths) or _read_keys_from_files(paths)
        return [key for key in dict.fromkeys(keys) if key.partition(":")[0] in channels]
    return []


def _read_keys_from_database(paths: StatePaths) -> list[str]:
    sql = (
        "SELECT key FROM sessions WHERE key NOT IN (SELECT key FROM session_archives) "
        "ORDER BY updated_at DESC"
    )
    return [key for (key,) in query_database(paths.sessions / DATABASE, sql)]


def _read_keys_from_files(paths: StatePaths) -> list[str]:
    archived_keys = []
    with suppress(OSError, ValueError, KeyError):
        archived_keys = json.loads((paths.data_dir / "webui/sidebar-state.json").read_bytes())[
            "archived_keys"
        ]
    sessions = []
    for path in paths.sessions.glob("*.jsonl"):
        with suppress(ValueError, KeyError, TypeError), path.open("rb") as file:
            header = json.loads(file.readline())
            key = header["key"]
            if key not in archived_keys:
                address = header["metadata"]["last_channel"] if key == _UNIFIED_SESSION else key
                sessions.append((header["updated_at"], address))
    return [address for _, address in sorted(sessions, reverse=True)]


def describe_notice_target(paths: StatePaths, config: LoadedConfig) -> str:
    if config.settings.notify:
        return f"go to {config.settings.notify}"
    if chats := list_recent_chats(paths, config.channels):
        return f"go to the latest chat ({chats[0]}), with no names in them"
    return "go nowhere but the log, until someone starts a chat"
