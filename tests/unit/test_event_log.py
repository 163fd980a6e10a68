"""Events reach an application that has configured structlog."""

import structlog
from structlog.testing import capture_logs

from nanobot_dreamguard.event_log import open_event_log, read_events
from nanobot_dreamguard.events import Notice


def test_capture_logs_sees_events_and_the_file_still_gets_them(tmp_path):
    log = open_event_log(tmp_path / "events.jsonl", lambda _level, _line: None)
    with capture_logs() as captured:
        log.bind(run="a")(Notice(message="Hello"))
    structlog.reset_defaults()
    expected = {"event": "dreamguard.notice", "message": "Hello", "run": "a", "v": 1}
    assert captured == [{**expected, "log_level": "warning"}]
    assert expected.items() < next(read_events(tmp_path / "events.jsonl")).items()
