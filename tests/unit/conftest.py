import os

import pytest

from tests.unit.fake_host import FakeHost


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


@pytest.fixture(autouse=True)
def _disable_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
