"""The server's own settings."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from fleetwing.core.config.option import option
from fleetwing.core.errors import ConfigError

# The second keeps a server guarded when only the command's name was changed.
API_KEY_VARIABLES = ("FLEETWING_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True)
class ServerConfig:
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 opens it to the network.")
    port: Annotated[int, Meta(ge=0, le=65535)] = option(8000, "The port; 0 takes a free one.")
    api_key: Annotated[str, Meta(min_length=1)] | None = option(
        None, "Demand this key of every client. Default: the variable FLEETWING_API_KEY."
    )
    ssl_certfile: str | None = option(None, "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = option(None, "The certificate's key, if its file does not hold it.")
    allowed_origins: tuple[str, ...] = option(
        (), "Web origins that may call the server from a browser (CORS). Default: none."
    )
    allow_runtime_lora_updating: bool = option(
        False, "Let clients load and unload adapters, from any path that the server can read."
    )
    max_body_bytes: Annotated[int, Meta(ge=1)] = option(32 * 2**20, "Largest request body.")
    max_queued_requests: Annotated[int, Meta(ge=0)] = option(
        2048, "Sequences that may wait beyond --max-num-seqs, before the server answers 429."
    )
    max_logprobs: Annotated[int, Meta(ge=0)] = option(20, "Most alternatives for each token.")
    shutdown_timeout: Annotated[float, Meta(ge=0, le=86_400)] = option(
        30.0, "Seconds that requests in flight may go on after SIGTERM."
    )
    watchdog_timeout: Annotated[float, Meta(gt=0)] = option(
        120.0, "Seconds without progress after which the engine counts as stuck."
    )
    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info", "debug, info, warning or error. At info, each request leaves one line."
    )

    def __post_init__(self) -> None:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile.")
