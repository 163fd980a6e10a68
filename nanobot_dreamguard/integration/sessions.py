"""nanobot's stored sessions.

Building nanobot's `SessionManager` would run its migrations, so the files are read directly.
"""

import base64
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

DATABASE = "sessions.sqlite3"  # 0.5.0; 0.3.5 has a file for each session


def query_database(path: Path, sql: str, *parameters: object) -> list[Any]:
    if not path.is_file():
        return []
    # Even a read-only connection creates a write-ahead log where there is none.
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as db:
        return db.execute(sql, parameters).fetchall()


def get_session_file_name(key: str) -> str:
    return base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")
