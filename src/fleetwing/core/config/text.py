"""How text becomes tokens."""

from dataclasses import dataclass

from fleetwing.core.config.option import option


@dataclass(frozen=True)
class TextConfig:
    tokenizer: str | None = option(None, "A hub id or a folder. Default: the model's own.")
    chat_template: str | None = option(None, "A Jinja template, or a file that holds one.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids in, token ids out.")
    served_model_name: str | None = option(None, "The model's name in the API. Default: MODEL.")
