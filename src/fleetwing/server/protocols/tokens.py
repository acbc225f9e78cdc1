"""vLLM's /tokenize and /detokenize."""

from typing import Any

from fleetwing.server import limits
from fleetwing.server.bodies import Body
from fleetwing.server.errors import HttpError
from fleetwing.server.exchange import Endpoint
from fleetwing.server.service import Service
from fleetwing.text.conversation import Conversation


class TokenizeRequest(Body):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None  # Default: to a prompt, but not to messages.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    return_token_strs: bool = False


class DetokenizeRequest(Body, kw_only=True):
    tokens: list[int]
    model: str | None = None


def tokenize(service: Service, body: TokenizeRequest, request_id: str) -> dict[str, Any]:
    intake = service.intake_for(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise HttpError(400, "Send either prompt or messages.", "prompt")
    text, images, field = body.prompt or "", [], "prompt"
    if body.messages is not None:
        chat = Conversation(
            body.messages,
            body.tools,
            "none",
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            template_kwargs=body.chat_template_kwargs,
        )
        made = intake.render(chat)
        text, images, field = made.text, made.images, "messages"
    special = field == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    ids, _ = intake.encode(text, images, special=special, field=field, limit=limits.MAX_TOKENIZED)
    result = {"count": len(ids), "max_model_len": intake.info.max_model_len, "tokens": ids}
    if body.return_token_strs:
        result["token_strs"] = intake.need_tokenizer(field).hf.convert_ids_to_tokens(ids)
    return result


def detokenize(service: Service, body: DetokenizeRequest, request_id: str) -> dict[str, str]:
    intake = service.intake_for(body.model)
    limits.check_size("tokens", len(body.tokens), limits.MAX_TOKENIZED, "tokens")
    ids = intake.token_ids(body.tokens, "tokens")
    return {"prompt": intake.need_tokenizer("tokens").decode(ids)}


ENDPOINTS = [
    Endpoint("/tokenize", "Turn a text or a conversation into tokens", TokenizeRequest, tokenize),
    Endpoint("/detokenize", "Turn tokens into text", DetokenizeRequest, detokenize),
]
