"""Anthropic's rule that binds each thinking block to everything that was sent before it."""

import hashlib
import json


def sign_prefix(request, message_count=None):
    """Return a hash of the system prompt, the tools and the first `message_count` messages."""
    messages = [
        (message["role"], _normalize_value(message["content"]))
        for message in request["messages"][:message_count]
    ]
    prefix = [
        _normalize_value(request.get("system")),
        _normalize_value(request.get("tools")),
        messages,
    ]
    return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()


def verify_signatures(request):
    """Return whether each thinking block still follows the prefix that it was signed with."""
    return [
        block["signature"] == sign_prefix(request, index)
        for index, message in enumerate(request["messages"])
        for block in message["content"]
        if isinstance(block, dict) and block["type"] == "thinking"
    ]


def _normalize_value(value):
    """Remove cache markers, and treat a string as one text block."""
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    return [{k: v for k, v in block.items() if k != "cache_control"} for block in value or ()]
