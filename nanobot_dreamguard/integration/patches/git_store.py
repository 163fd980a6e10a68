"""`GitStore.auto_commit`: keeps uncommitted attempts out of nanobot's git history."""

from typing import Any

from nanobot.utils.gitstore import GitStore

from nanobot_dreamguard.integration.context import CURRENT_DREAM
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors


def _wrap_auto_commit(original: Any) -> Any:
    def auto_commit(self: Any, *args: Any, **kwargs: Any) -> Any:
        with capture_internal_errors("auto_commit"):
            invocation = CURRENT_DREAM.get()
            CURRENT_DREAM.set(None)
            if invocation and invocation.has_open_transaction:
                return None
        return original(self, *args, **kwargs)

    return auto_commit


PATCHES = [(GitStore, "auto_commit", _wrap_auto_commit)]
