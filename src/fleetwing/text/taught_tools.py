"""Tools for a model whose chat template knows none: said in plain messages, in Hermes' format."""

import json

from fleetwing.text.conversation import Message, Tool

_LESSON = """\
You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def teach_tools(messages: list[Message], tools: list[Tool]) -> list[Message]:
    result: list[Message] = []
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        role, parts = message["role"], list(message["content"])
        if calls := message.get("tool_calls"):
            parts = [part for part in parts if part.get("text") != ""]
            for call in calls:
                parts.append(_text(f"<tool_call>\n{_json(call['function'])}\n</tool_call>"))
        if role == "tool":
            role, parts = "user", [_text("<tool_response>"), *parts, _text("</tool_response>")]
        if role == "user" and before["role"] == "tool":  # Many templates want turns to alternate.
            result[-1]["content"] += parts
        else:
            kept = {k: v for k, v in message.items() if k not in ("tool_calls", "tool_call_id")}
            result.append(kept | {"role": role, "content": parts})
    if not tools:
        return result
    lesson = _LESSON.format(tools="\n".join(_json(t.declaration["function"]) for t in tools))
    if result[0]["role"] == "system":
        result[0]["content"].append(_text(f"\n{lesson}"))
    else:
        result.insert(0, {"role": "system", "content": [_text(lesson)]})
    return result


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
