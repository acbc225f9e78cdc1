"""How a setting is declared. Flags, keywords and their checks all derive from the declaration."""

from dataclasses import field, fields
from typing import Any

import msgspec

from fleetwing.core.errors import ConfigError


def option(default: Any, help: str) -> Any:
    """Declare a setting. Its annotation, with any `msgspec.Meta` bounds, is its validation."""
    return field(default=default, metadata={"help": help})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def take_section(section: type, options: dict[str, Any]) -> Any:
    """Build a section from the options that belong to it, and remove those from `options`."""
    values = {}
    for setting in fields(section):
        if setting.name not in options:
            continue
        value = options.pop(setting.name)
        try:
            values[setting.name] = msgspec.convert(value, setting.type)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"{flag(setting.name)} cannot be {value!r}: {error}.", fix=setting.metadata["help"]
            ) from None
    return section(**values)
