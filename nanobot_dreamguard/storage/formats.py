"""Finds the stored files that a newer version wrote. Their readers ignore such data."""

import re
from collections.abc import Iterator
from pathlib import Path

from nanobot_dreamguard.events import FORMAT_VERSION
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state import State
from nanobot_dreamguard.storage.usage_ledger import LEDGER_VERSION

_VERSION_FIELD = re.compile(rb'"v": ?(\d{1,9})')  # inside a JSON string, the quotes are escaped


def find_newer_files(paths: StatePaths) -> Iterator[Path]:
    max_versions = {
        paths.state: State().v,
        paths.jobs: 1,
        paths.evaluations: 1,
        paths.events: FORMAT_VERSION,
        **dict.fromkeys(sorted(paths.timelines.glob("*.jsonl")), FORMAT_VERSION),
        **dict.fromkeys(sorted(paths.spend.glob("*.jsonl")), LEDGER_VERSION),
    }
    for path, max_version in max_versions.items():
        versions = set(_VERSION_FIELD.findall(read_or_none(path) or b""))
        if any(int(version) > max_version for version in versions):
            yield path
