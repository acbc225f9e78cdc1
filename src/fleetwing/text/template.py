"""A model's chat template, and what probing shows that it can take."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from fleetwing.core.errors import ConfigError, RequestError
from fleetwing.core.hub import read_json
from fleetwing.text.conversation import Conversation, Message, Tool, read_messages, read_tools
from fleetwing.text.taught_tools import teach_tools
from fleetwing.text.tokenizer import Tokenizer

_PROBE = "fleetwing_probe"
# Arguments of Transformers' renderer, which a caller's variables must not stand in for.
_RESERVED = frozenset(
    [
        "messages",
        "conversations",
        "tools",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "return_assistant_tokens_mask",
    ]
)


def find_template(option: str | None, tokenizer: Tokenizer, folder: Path) -> dict[str, str]:
    """Templates by name: "default", and "tool_use" if the model has one. Empty if it has none."""
    if option is None:
        found = tokenizer.hf.chat_template
        if (folder / "chat_template.json").exists():  # A processor's, which knows about images.
            found = read_json(folder / "chat_template.json").get("chat_template", found)
    elif os.path.isfile(path := os.path.expanduser(option)):
        data = Path(path).read_bytes()
        try:
            text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise ConfigError(
                f"{option} cannot be read: {error}.", fix="Save it as UTF-8."
            ) from None
        found = text.replace("\r\n", "\n")
    elif "{{" in option or "{%" in option:
        found = option
    else:
        raise ConfigError(f"--chat-template {option} is neither a file nor a Jinja template.")
    templates = found if isinstance(found, dict) else {"default": found} if found else {}
    return templates if "default" in templates else {}


class ChatTemplate:
    def __init__(self, templates: dict[str, str], tokenizer: Tokenizer) -> None:
        self._templates = templates
        self._variables = tokenizer.hf.special_tokens_map
        self.source = templates.get("tool_use", templates["default"])
        user = {"role": "user", "content": _PROBE}
        parts = {"role": "user", "content": [{"type": "text", "text": _PROBE}]}
        self._wants_parts = not self._shows([user]) and self._shows([parts])
        self._has_system = self._shows(self._probe("system", "user"), count=2)
        self._has_developer = "'developer'" in self.source or '"developer"' in self.source
        self.shows_images = self._probe_images()
        tools = read_tools([{"function": {"name": _PROBE}}])
        self.shows_tools = self._shows(self._probe("user"), [tools[0].declaration], count=2)

    def render(
        self,
        chat: Conversation,
        messages: list[Message],
        tools: list[Tool],
        *,
        native_tools: bool,
        short_ids: bool,
    ) -> str:
        if clash := _RESERVED & chat.template_kwargs.keys():
            raise RequestError(
                f"chat_template_kwargs cannot set {min(clash)}.", field="chat_template_kwargs"
            )
        if not self._has_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if not native_tools:
            messages = teach_tools(messages, tools)
        if not self._has_system and [m["role"] for m in messages[:2]] == ["system", "user"]:
            system, user, *rest = messages  # The model's makers advise just this.
            parts = [*system["content"], {"type": "text", "text": ""}, *user["content"]]
            messages = [user | {"content": parts}, *rest]
        try:
            return self._render(
                [self._shape(message, short_ids) for message in messages],
                [tool.declaration for tool in tools] if tools and native_tools else None,
                chat.template_kwargs,
                add_generation_prompt=chat.add_generation_prompt
                and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(
                f"The model's chat template refused these messages: {str(error)[:200]}",
                field="messages",
            ) from None

    def _shape(self, message: Message, short_ids: bool = False) -> Message:
        message, parts = dict(message), message["content"]
        if not self._wants_parts and all(part["type"] == "text" for part in parts):
            message["content"] = "\n".join(part["text"] for part in parts)
        if "reasoning" in message and not (message["content"] and "tool_calls" in message):
            message["thinking"] = message["reasoning"]  # Harmony's name; it refuses all three.
        if short_ids and "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
        if short_ids and "tool_calls" in message:
            message["tool_calls"] = [c | {"id": _short_id(c["id"])} for c in message["tool_calls"]]
        return message

    def _render(
        self,
        messages: list[Message],
        tools: list[Message] | None,
        variables: Mapping[str, Any],
        **switches: bool,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        rendered, _ = render_jinja_template(
            conversations=[messages],
            tools=tools,
            chat_template=self.source if tools else self._templates["default"],
            **{**self._variables, **variables, **switches},
        )
        return rendered[0]

    def _probe(self, *roles: str) -> list[Message]:
        messages, _ = read_messages([{"role": role, "content": _PROBE} for role in roles])
        return [self._shape(message) for message in messages]

    def _probe_images(self) -> bool:
        text = {"type": "text", "text": _PROBE}
        message = {"role": "user", "content": [{"type": "image"}, text]}
        return self._shows([message])

    def _shows(self, messages: list[Message], tools: Any = None, count: int = 1) -> bool:
        try:
            text = self._render(messages, tools, {}, add_generation_prompt=True)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template is invalid at line {error.lineno}: {error.message}",
                fix="Name another with --chat-template.",
            ) from None
        except Exception:
            return False
        return text.count(_PROBE) >= count and f"'text': '{_PROBE}'" not in text


def _short_id(call_id: str) -> str:
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
