"""Everything on the text side that can be loaded before, or beside, the engine."""

from dataclasses import dataclass
from typing import Self

from fleetwing.core.config import Config
from fleetwing.core.logs import logger
from fleetwing.text.chat import ChatFormat
from fleetwing.text.formats import thinking_format, tool_format
from fleetwing.text.generation import GenerationDefaults
from fleetwing.text.template import ChatTemplate, find_template
from fleetwing.text.tokenizer import Tokenizer, tokenizer_folder


@dataclass(frozen=True)
class TextAssets:
    defaults: GenerationDefaults
    tokenizer: Tokenizer | None
    chat: ChatFormat | None

    @classmethod
    def load(cls, config: Config) -> Self:
        tool_format("", config.text.tool_call_parser)  # A wrong name fails with any template.
        thinking_format("", config.text.reasoning_parser)
        defaults = GenerationDefaults.load(config.model)
        if config.text.skip_tokenizer_init:
            return cls(defaults, None, None)
        tokenizer = Tokenizer.load(config)
        templates = find_template(config.text.chat_template, tokenizer, tokenizer_folder(config))
        if not templates:
            return cls(defaults, tokenizer, None)
        chat = ChatFormat(ChatTemplate(templates, tokenizer), tokenizer, config.text)
        logger.info("Chat template: %s.", chat.describe())
        return cls(defaults, tokenizer, chat)
