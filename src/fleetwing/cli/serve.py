"""fleetwing serve"""

import os
from typing import Any

from fleetwing.cli.flags import MODEL, with_flags
from fleetwing.core.config import Config
from fleetwing.core.config.option import take_section
from fleetwing.core.errors import ConfigError
from fleetwing.core.logs import show_logs
from fleetwing.server.config import API_KEY_VARIABLES, ServerConfig


@with_flags(ServerConfig, *Config.sections().values())
def serve(model: str = MODEL, **options: Any) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's APIs and a chat page."""
    from fleetwing.cli.launch import launch
    from fleetwing.server.listener import claim

    if key := next(filter(None, map(os.environ.get, API_KEY_VARIABLES)), None):
        options.setdefault("api_key", key)
    if "api_key" in options:
        options["api_key"] = options["api_key"].strip()  # Secret files end in a line break.
    settings = take_section(ServerConfig, options)
    config = Config.from_options(model, **options)
    if settings.allow_runtime_lora_updating and not config.lora.enable_lora:
        raise ConfigError("--allow-runtime-lora-updating needs --enable-lora.")
    show_logs(settings.log_level.upper())
    with claim(settings) as listener, launch(config, settings) as service:
        from fleetwing.server.run import run

        run(service, listener)
