"""Anthropic's Messages and OpenAI's Responses formats, to and from the chat format."""

import json

from nanobot_dreamguard.demo.model import build_tool_calls


def _get_text(content):
    if isinstance(content, list):
        return "\n".join(block.get("text", "") for block in content)
    return content or ""


def _from_anthropic(request):
    yield {"role": "system", "content": _get_text(request.get("system"))}
    for message in request["messages"]:
        blocks = message["content"] if isinstance(message["content"], list) else []
        results = [block for block in blocks if block["type"] == "tool_result"]
        yield from ({"role": "tool", "content": _get_text(block["content"])} for block in results)
        if not results:
            yield {"role": message["role"], "content": _get_text(message["content"])}


def _from_responses(request):
    yield {"role": "system", "content": request.get("instructions", "")}
    for item in request["input"]:
        if item.get("type") == "function_call_output":
            yield {"role": "tool", "content": _get_text(item["output"])}
        else:
            yield {"role": item.get("role", "assistant"), "content": _get_text(item.get("content"))}


def to_chat_format(wire_format, request):
    if wire_format not in EVENTS:
        return request
    messages = (_from_anthropic if wire_format == "messages" else _from_responses)(request)
    tools = [{"function": tool} for tool in request.get("tools") or ()]
    return {
        "model": request["model"],
        "messages": list(messages),
        "tools": tools,
        "form": wire_format,
    }


def _build_anthropic_events(reply, tokens, signature):
    usage = {"input_tokens": tokens, "output_tokens": 0}
    message = {"id": "m", "type": "message", "role": "assistant", "content": [], "model": "m"}
    yield {"type": "message_start", "message": {**message, "usage": usage}}
    blocks = []
    if reply.text:
        blocks.append(({"type": "text", "text": ""}, {"type": "text_delta", "text": reply.text}))
    blocks += [
        (
            {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}},
            {"type": "input_json_delta", "partial_json": call["function"]["arguments"]},
        )
        for call in build_tool_calls(reply)
    ]
    if signature:
        block = {"type": "thinking", "thinking": "Let me see.", "signature": ""}
        blocks.insert(0, (block, {"type": "signature_delta", "signature": signature}))
    for index, (block, delta) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = reply.finish or ("tool_use" if reply.calls else "end_turn")
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


def _build_responses_events(reply, tokens, _signature):
    items = [
        {"type": "function_call", "id": f"fc_{c['id']}", "call_id": c["id"], **c["function"]}
        for c in build_tool_calls(reply)
    ]
    if reply.finish == "compaction":  # the server has summarised the context itself
        items.insert(0, {"type": "compaction", "id": "c", "encrypted_content": json.dumps(tokens)})
    if reply.text:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        items.append({"type": "message", "id": "m", "role": "assistant", "content": [part]})
        yield {"type": "response.output_text.delta", "delta": reply.text}
    for index, item in enumerate(items):
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
    response = {"id": "r", "status": "completed", "output": items, "usage": usage}
    yield {"type": "response.completed", "response": response}


#: By the last part of the URL.
EVENTS = {"messages": _build_anthropic_events, "responses": _build_responses_events}
