"""The GET request that tells a monitoring service that nothing is failing."""

import threading
from collections.abc import Callable
lazy from urllib.request import Request, urlopen

from nanobot_dreamguard.event_log import EventLog
from nanobot_dreamguard.events import Error
from nanobot_dreamguard.settings import SECTION

_TIMEOUT_SECONDS = 10


class Pinger:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._has_failed = False

    def ping_if_healthy(self, url: str, is_healthy: Callable[[], bool]) -> None:
        """It runs in a thread of its own, so that it never delays a run or a shutdown."""
        threading.Thread(target=self._send_ping, args=(url, is_healthy), daemon=True).start()

    def _send_ping(self, url: str, is_healthy: Callable[[], bool]) -> None:
        try:
            if not is_healthy():
                return
            request = Request(url, headers={"User-Agent": "nanobot-dreamguard"})
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                # healthchecks.io answers an unknown check with "200 OK (not found)".
                problem: object = b"not found" in response.read(100).lower() and "check not found"
        except Exception as error:  # its text could quote the URL
            problem = getattr(error, "code", None) or type(error).__name__
        if problem and not self._has_failed:
            self._log(Error(message=f"the ping to {SECTION}.pingUrl failed ({problem})"))
        self._has_failed = bool(problem)
