"""Finds a model's files, in a folder or on the Hugging Face hub."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fleetwing.core.errors import ModelError

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_OTHER_RUNTIMES = ("onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*")


def fetch(name: str, revision: str | None, patterns: Sequence[str] = SMALL_FILES) -> Path:
    """Return the folder that holds `name`'s files, downloading those that match `patterns`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise ModelError(f"{name} is a file.", fix="Name the folder that holds config.json.")
    if name.startswith(("/", ".", "~")):
        raise ModelError(f"There is no folder {name}.", fix="Check the path, or give a hub id.")
    return _download(name, revision, tuple(patterns))


@functools.cache
def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=list(_OTHER_RUNTIMES),
            tqdm_class=Silent if patterns == SMALL_FILES else None,
        )
    except errors.GatedRepoError:
        raise ModelError(
            f"{name} is gated.", fix="Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{name} has no revision {revision!r}.", fix="Check --revision.") from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise ModelError(
            f"{name} is neither a folder nor a model on the hub.",
            fix="Check the spelling; for a private model, run `hf auth login`.",
        ) from None
    except (errors.HfHubHTTPError, OSError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"{name} is not a folder, and fetching it from the hub failed: {cause}",
            fix="Check the spelling, the network and the free disk space.",
        ) from None
    return Path(str(folder))


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in any Unicode encoding, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ModelError(
            f"{path.parent} has no {path.name}.", fix="Name a model in Transformers' format."
        ) from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {error}.", fix="Fetch it again.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object.", fix="Fetch it again.")
    return value


def read_config(folder: Path, overrides: dict[str, Any] | None) -> dict[str, Any]:
    """config.json, with `overrides` laid over it. Nested sections such as text_config merge."""
    config = read_json(folder / "config.json")
    for key, value in (overrides or {}).items():
        nested = key.endswith("_config") and isinstance(config.get(key), dict)
        config[key] = config[key] | value if nested and isinstance(value, dict) else value
    return config
