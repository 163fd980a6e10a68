"""Checks that this nanobot has everything that the guard relies on."""

import inspect
from pkgutil import resolve_name

from packaging.version import Version

from nanobot_dreamguard.integration import dialect

#: Each name that we use, under `nanobot.`, with the parameters that it must take.
_REQUIRED_SIGNATURES = frozendict(
    {
        "agent.loop:AgentLoop.process_direct": "content session_key ephemeral runtime",
        "agent.loop:AgentLoop.llm_runtime": "",
        "agent.runner:AgentRunner.run": "spec",
        "agent.runner:AgentRunSpec": "hook events session_key tools runtime max_iterations",
        "agent.runner:AgentRunResult": "final_content messages stop_reason failure_error_kind",
        "agent.hook:AgentHook": "reraise",
        "agent.hook:AgentHook.before_iteration": "context",
        "agent.hook:AgentHook.after_iteration": "context",
        "agent.hook:AgentHook.before_execute_tool": "context tool_call tool params",
        "agent.hook:AgentHookContext": "messages response tool_calls tool_results tool_events",
        "agent.hook:CompositeHook": "hooks",
        "agent.memory:MemoryArchiver.archive": "session_key",
        "agent.turn_delivery:TurnDelivery.fail": "publish_completion",
        "llm_usage.context:current_llm_usage_source": "",
        "utils.helpers:strip_think": "",
        "agent.memory:MemoryStore.build_dream_prompt": "",
        "agent.memory:MemoryStore.build_dream_tools": "",
        "agent.memory:MemoryStore.set_last_dream_cursor": "cursor",
        "agent.memory:MemoryStore._dream_template": "",
        f"agent.context_governance:{dialect.OVERFLOW_ERROR}": "",
        "agent.skills:parse_skill_metadata": "content",
        "agent.tools.base:ToolResult.error": "",
        "agent.tools.context:current_request_context": "",
        "command.router:CommandRouter.dispatch": "ctx",
        "events:EventSink": "publish accepts_type",
        "events:ContextCompactionEvent": "phase",
        "events:RetryStatusEvent": "state",
        "providers.base:LLMProvider.chat_stream_with_retry": "messages tools",
        f"providers.base:LLMProvider.{dialect.PROVIDER_TRY_METHOD}": "",
        "providers.base:LLMProvider.is_arrearage_response": "response",
        "providers.base:LLMProvider.is_transient_response": "response",
        "utils.gitstore:GitStore.auto_commit": "",
    }
)


def find_incompatibility() -> str | None:
    """Return why the installed nanobot cannot be guarded, or None."""
    if Version(dialect.VERSION) < Version(dialect.MIN_VERSION):
        return f"nanobot {dialect.VERSION} is older than {dialect.MIN_VERSION}"
    missing = [
        name
        for name, parameters in _REQUIRED_SIGNATURES.items()
        if not _has_signature(name, parameters)
    ]
    if not any(_has_signature(name, "") for name in dialect.WRITE_TARGETS):
        missing.append(dialect.WRITE_TARGETS[0])
    if missing:
        return f"nanobot {dialect.VERSION} lacks or has changed {', '.join(missing)}"
    return None


def _has_signature(name: str, parameters: str) -> bool:
    try:
        actual = inspect.signature(resolve_name(f"nanobot.{name}")).parameters
    except ImportError, AttributeError, TypeError, ValueError:
        return False
    return set(parameters.split()) <= set(actual)
