"""Reading the settings from a config file."""

import json
from pathlib import Path

import pytest
from nanobot.config.loader import load_config

from nanobot_dreamguard.integration.config import load_config_file
from nanobot_dreamguard.settings import Settings

ROOT = Path(__file__).parents[2]
DEFAULTS = Settings(enabled=True)


@pytest.fixture
def load_settings(tmp_path):
    def load_settings(section=None, channels=(), **config):
        path = tmp_path / "config.json"
        path.write_text(
            json.dumps({"channels": {"dreamguard": section, **dict(channels)}, **config})
        )
        reading = load_config_file(path)
        return reading.settings, reading.problems

    return load_settings


def test_the_example_is_valid_for_nanobot_and_for_the_guard():
    path = ROOT / "examples" / "config.json"
    reading = load_config_file(path)
    assert (reading.settings.is_enforcing, reading.problems) == (True, [])
    assert reading.settings.rescue_preset in load_config(path).model_presets


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert [key for key in DEFAULTS.model_dump() if f"| `{key}` |" not in manual] == []


@pytest.mark.parametrize(
    ("section", "enabled"),
    [(None, False), ({}, True), (True, True), (False, False), ({"enabled": "false"}, False)],
)
def test_a_section_enables_the_guard_unless_it_says_otherwise(load_settings, section, enabled):
    assert load_settings(section) == (Settings(enabled=enabled), [])


def test_spellings_references_and_environment_overrides(load_settings, monkeypatch):
    monkeypatch.setenv("MINUTES", "0.5")
    monkeypatch.setenv("NANOBOT_CHANNELS__DREAMGUARD__MAXTOKENS", "9")
    settings, problems = load_settings(
        {"stall_minutes": "${MINUTES}", "maxTokens": 5, "mode": "Observe"}
    )
    assert (settings.stall_minutes, settings.max_tokens, settings.mode) == (0.5, 9, "observe")
    assert problems == []


@pytest.mark.parametrize("value", [["Cron", "chat"], "cron, chat", '["cron", "chat"]'])
def test_watch_takes_a_list_or_text(load_settings, value):
    assert load_settings({"watch": value})[0].watch == ["cron", "chat"]


@pytest.mark.parametrize(
    "target", ["matrix:!a:b.org", {"channel": "matrix", "chat_id": "!a:b.org"}]
)
def test_notify_takes_a_string_or_an_object(load_settings, target):
    assert (
        load_settings({"notify": target}, channels={"matrix": {"enabled": True}})[0].notify
        == "matrix:!a:b.org"
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("stallMinutes", 0),
        ("stallMinutes", "nan"),
        ("stallMinutes", None),
        ("stallMinutes", "${UNSET_MINUTES}"),
        ("maxIterations", True),
        ("maxIterations", 2.5),
        ("maxTokens", "hunter2"),
        ("enabled", "maybe"),
        ("patience", 2),
        ("notify", "telegram"),
        ("notify", {"channel": "telegram"}),
        ("mode", ["observe"]),
        ("notify", "telegarm:1"),
        ("watch", ["heartbeet"]),
        ("pingUrl", "file:///hunter2"),
        ("dailyTokens", 0),
    ],
)
def test_a_bad_value_is_named_but_not_quoted_and_the_default_applies(load_settings, key, value):
    settings, (problem,) = load_settings({key: value})
    assert settings == DEFAULTS
    assert f"channels.dreamguard.{key} is ignored" in problem
    assert "hunter2" not in problem


@pytest.mark.parametrize(
    ("config", "home"),
    [
        ({"agents": {"defaults": {"dream": {"max_tokens": 1}}}}, "channels.dreamguard.maxTokens"),
        ({"agents": {"defaults": {"dream": {"guard": {}}}}}, "channels.dreamguard"),
        ({"agents": {"defaults": {"dreamGuard": {}}}}, "channels.dreamguard"),
        ({"tools": {"dreamguard": {"enabled": True}}}, "channels.dreamguard"),
    ],
)
def test_a_misplaced_setting_is_told_where_it_belongs(load_settings, config, home):
    (problem,) = load_settings(**config)[1]
    assert problem.endswith(f"it belongs at {home}")


def test_nanobots_own_settings_are_not_mistaken_for_ours(load_settings):
    agents = {"defaults": {"maxTokens": 1, "dream": {"enabled": True}}}
    presets = {"dream": {"model": "small", "maxTokens": 1}, "dreamguard": {"model": "large"}}
    assert load_settings({}, agents=agents, modelPresets=presets) == (DEFAULTS, [])


def test_a_removed_setting_is_named(load_settings):
    assert load_settings({"recall": False})[1][0].endswith(
        "recall is no longer a setting; remove it"
    )


def test_only_what_bears_on_dream_counts_as_a_new_setup(load_settings, tmp_path):
    def get_config_hash(*args, **config):
        load_settings(*args, **config)
        return load_config_file(tmp_path / "config.json").config_hash

    assert get_config_hash({}) == get_config_hash({"notify": "websocket:1", "watch": "cron"})
    assert (
        get_config_hash({"patience": 9})
        != get_config_hash({})
        != get_config_hash({}, agents={"defaults": {"model": "b"}})
    )


@pytest.mark.parametrize(
    ("channel", "is_enabled"),
    [("feishu", True), ("feishu.work", True), ("feishu.assistant-3", True), ("feishu.off", False)],
)
def test_notify_accepts_the_enabled_instances_of_feishu(tmp_path, channel, is_enabled):
    instances = [{"id": "default"}, {"id": "work"}, {}, {"id": "off", "enabled": False}]
    channels = {
        "feishu": {"enabled": True, "instances": instances},
        "dreamguard": {"enabled": True, "notify": f"{channel}:oc_1"},
    }
    (tmp_path / "config.json").write_text(json.dumps({"channels": channels}))
    assert bool(load_config_file(tmp_path / "config.json").settings.notify) is is_enabled
