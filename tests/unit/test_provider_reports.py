"""What providers report and charge."""

import re
from datetime import UTC, datetime

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot
from nanobot.providers.base import LLMResponse

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.prompt_truncation import PromptSize, find_suspected_window
from nanobot_dreamguard.integration.providers import classify_error
from nanobot_dreamguard.pricing import price_requests


@pytest.mark.parametrize(
    ("before", "now", "window"),
    [
        ((3000, 3100), (16_900, 4096), 4096),
        (None, (16_900, 4095), 4095),
        (None, (16_900, 3300), 3300),
        (None, (34_605, 16_386), 32_768),
        ((3500, 3500), (8671, 7451), 8192),  # the task was dropped
        ((3500, 3500), (8671, 8100), None),
        ((3000, 2700), (9000, 8000), None),  # a better tokenizer than our estimate
        ((3000, 3000), (7100, 4096), None),  # only what was not cached
        ((7000, 4000), (11_000, 4000), None),
        ((4300, 4096), (4400, 4096), 4096),
        (None, (4000, 4096), None),
        (None, (16_900, 12), None),
    ],
)
def test_a_cut_prompt_is_told_from_its_reported_size(before, now, window):
    now, before = (sizes and PromptSize(4 * sizes[0], *sizes) for sizes in (now, before))
    assert find_suspected_window(now, before, task_chars=4 * 1220) == window


@pytest.mark.parametrize(
    ("status", "text", "cause"),
    [
        (504, "The load balancer timed out", Cause.REJECTED),
        (400, "Your credit balance is too low", Cause.PROVIDER_ERROR),
    ],
)
def test_only_an_accounts_balance_is_an_outage(status, text, cause):
    assert (
        classify_error(LLMResponse(text, finish_reason="error", error_status_code=status)) is cause
    )


def test_prices_follow_each_models_own_steps_and_hours():
    def is_different(provider, model, *requests):
        together = price_requests(
            (provider, model, at, given, 100, 0, 0) for at, given in requests
        ).cost
        apart = [
            calc_price(
                Usage(input_tokens=given, output_tokens=100),
                model,
                provider_id=provider,
                genai_request_timestamp=datetime.fromtimestamp(at / 1000, UTC),
            ).total_price
            for at, given in requests
        ]
        return together != pytest.approx(float(sum(apart)), abs=1e-8)

    sizes = (20_000, 40_000, 110_000, 150_000, 260_000, 600_000)
    requests = [
        (1_799_000_000_000 + hour * 3_600_000, n) for hour in range(0, 24, 5) for n in sizes
    ]
    sellers = [p for p in get_snapshot().providers if p.id in ("openrouter", "deepseek", "openai")]
    varying = [(p.id, m.id) for p in sellers for m in p.models if re.search("Tier|Time", repr(m))]
    assert varying
    assert [model for seller, model in varying if is_different(seller, model, *requests)] == []
