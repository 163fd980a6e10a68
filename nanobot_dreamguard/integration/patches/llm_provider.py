"""`LLMProvider`: passes each request of a guarded run, and each try of it, through the hook."""

from typing import Any

from nanobot.llm_usage.context import current_llm_usage_source
from nanobot.providers.base import LLMProvider

from nanobot_dreamguard.integration.context import CURRENT_HOOK
from nanobot_dreamguard.integration.dialect import PROVIDER_TRY_METHOD
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
lazy from nanobot_dreamguard.integration.job_hook import build_heartbeat_accounting_hook
lazy from nanobot_dreamguard.integration.middleware.base import ModelCall, ProviderCall


def _wrap_request(original: Any) -> Any:
    async def chat_stream_with_retry(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook = CURRENT_HOOK.get()
        if hook is None or args:
            return await original(self, *args, **kwargs)
        return await hook.call_model(
            self, ModelCall(kwargs), lambda call: original(self, **call.arguments)
        )

    return chat_stream_with_retry


def _wrap_try(original: Any) -> Any:
    """This is below nanobot's retries and fallbacks, so a stream callback here blocks neither."""

    async def send_once(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook = None
        with capture_internal_errors(PROVIDER_TRY_METHOD):
            arguments = args[0] if args else kwargs  # 0.5.0 passes them as one dict
            model = arguments.get("model") or self.get_default_model()
            call = ProviderCall(self.provider_name, str(model), arguments)
            hook = CURRENT_HOOK.get()
            if not (hook and hook.is_open) and current_llm_usage_source() == "cron":
                hook = build_heartbeat_accounting_hook("evaluator")  # the only one outside a run
        if hook is None:
            return await original(self, *args, **kwargs)
        if args:
            return await hook.call_provider(
                call, lambda call: original(self, call.arguments, **kwargs)
            )
        return await hook.call_provider(call, lambda call: original(self, **call.arguments))

    return send_once


PATCHES = [
    (LLMProvider, "chat_stream_with_retry", _wrap_request),
    (LLMProvider, PROVIDER_TRY_METHOD, _wrap_try),
]
