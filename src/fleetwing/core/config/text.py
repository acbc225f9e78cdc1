"""How text and images become tokens, and how a reply is read."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from fleetwing.core.config.option import option


@dataclass(frozen=True)
class TextConfig:
    tokenizer: str | None = option(None, "A hub id or a folder. Default: the model's own.")
    chat_template: str | None = option(None, "A Jinja template, or a file that holds one.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids in, token ids out.")
    served_model_name: str | None = option(None, "The model's name in the API. Default: MODEL.")
    enable_auto_tool_choice: bool = option(True, "Let the model choose to call a tool.")
    tool_call_parser: str | None = option(
        None,
        "hermes, qwen3_xml, llama3_json, mistral, gemma4, functiongemma or openai. "
        "Default: what the chat template uses.",
    )
    reasoning_parser: str | None = option(
        None,
        "qwen3, deepseek_r1, mistral, gemma4, openai_gptoss or none. "
        "Default: what the chat template uses.",
    )
    allowed_media_domains: tuple[str, ...] = option(
        (), "Hosts that images may be fetched from. Default: none, so data URLs only."
    )
    max_images: Annotated[int, Meta(ge=0)] = option(32, "Most images in a request.")
    max_image_pixels: Annotated[int, Meta(ge=1)] = option(64_000_000, "Most pixels in an image.")
    max_image_bytes: Annotated[int, Meta(ge=1)] = option(20 * 2**20, "Largest image file.")
