"""Derives a command's flags from the declarations of the settings."""

import inspect
import json
import re
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import typer

from fleetwing.core.config.option import flag
from fleetwing.core.errors import ConfigError

Command = TypeVar("Command", bound=Callable[..., None])

MODEL = typer.Argument(help="A Hugging Face hub id or a folder.", metavar="MODEL")

_COUNT = re.compile(r"(\d+(?:\.\d+)?)([kKmM])")
_DOTTED = re.compile(r"(--[\w-]+)((?:\.[\w-]+)+)(?:=(.*))?", re.DOTALL)
_SCALES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_METAVARS = {int: "N", float: "X", dict: "JSON", tuple: "A,B"}


def with_flags(*sections: type) -> Callable[[Command], Command]:
    """Give a command one flag for each setting. Its `**options` gets those that were used."""
    settings = {
        setting.name: setting
        for section in sections
        for setting in fields(section)
        if setting.default is not MISSING
    }

    def decorate(command: Any) -> Any:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]

        def run(**given: Any) -> None:
            plain = {p.name: given.pop(p.name) for p in own}
            used = {name: value for name, value in given.items() if value not in (None, [])}
            command(**plain, **{name: _parse(settings[name], v) for name, v in used.items()})

        parameters = own + [_parameter(setting) for setting in settings.values()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        run.__doc__, run.__name__ = command.__doc__, command.__name__
        return run

    return decorate


def spread_lora_modules(arguments: list[str]) -> list[str]:
    """vLLM lets one --lora-modules take several values, each name=path or a JSON object."""
    spread: list[str] = []
    listing = False
    for argument in arguments:
        named = argument.replace("_", "-") == "--lora-modules"
        is_value = argument.startswith("{") or ("=" in argument and not argument.startswith("-"))
        if listing and is_value:
            spread += [] if spread[-1].startswith("--") else ["--lora-modules"]
            argument = _module_from_json(argument) if argument.startswith("{") else argument
        listing = named or (listing and is_value)
        spread.append(argument)
    return spread


def gather_dotted_keys(arguments: list[str], sections: Iterable[type]) -> list[str]:
    """vLLM lets a JSON flag be given key by key, as in --speculative-config.method ngram."""
    takes_json = {flag(f.name) for part in sections for f in fields(part) if _kind(f.type) is dict}
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(arguments)
    for argument in rest:
        found = _DOTTED.fullmatch(argument)
        if found is None or (name := found[1].replace("_", "-")) not in takes_json:
            plain.append(argument)
            continue
        value = next(rest, "--") if found[3] is None else found[3]
        if value.startswith("--"):
            raise ConfigError(f"{argument} needs a value.")
        with suppress(ValueError):
            value = json.loads(value)
        *parents, key = found[2][1:].split(".")
        place = objects.setdefault(name, {})
        for parent in parents:
            if not isinstance(place := place.setdefault(parent, {}), dict):
                raise ConfigError(f"{argument} names a key in {parent}, which is no object.")
        place[key] = value
    if both := objects.keys() & {given.partition("=")[0].replace("_", "-") for given in plain}:
        raise ConfigError(f"Give {min(both)} either as JSON or key by key, not both.")
    return plain + [f"{name}={json.dumps(value)}" for name, value in objects.items()]


def _module_from_json(text: str) -> str:
    try:
        module = json.loads(text)
        return json.dumps([f"{module['name']}={module['path']}"])
    except (ValueError, KeyError):
        raise ConfigError(f"--lora-modules needs a name and a path; got {text!r}.") from None


def _kind(annotation: Any) -> type:
    """The plain type under any bounds and `| None`."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return _kind(get_args(annotation)[0])
    return type(get_args(annotation)[0]) if origin is Literal else origin or annotation


def _parameter(setting: Field[Any]) -> inspect.Parameter:
    kind, name = _kind(setting.type), flag(setting.name)
    shown = setting.default not in (None, ()) and kind is not bool
    default = f" Default: {setting.default}." if shown else ""
    option = typer.Option(
        None,
        f"{name}/--no-{name[2:]}" if kind is bool and setting.default is not False else name,
        help=setting.metadata["help"] + default,
        metavar=None if kind is bool else _METAVARS.get(kind, "TEXT"),
        show_default=False,
    )
    annotation: Any = {bool: bool | None, tuple: list[str] | None}.get(kind, str | None)
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation
    )


def _parse(setting: Field[Any], value: Any) -> Any:
    kind = _kind(setting.type)
    try:
        if kind is int and (count := _COUNT.fullmatch(value)):
            return round(float(count[1]) * _SCALES[count[2]])
        if kind in (int, float):
            return kind(value)
        if kind is tuple:
            lists = (json.loads(v) if v.startswith('["') else v.split(",") for v in value)
            return tuple(str(item).strip() for items in lists for item in items if item)
        return json.loads(value) if kind is dict else value
    except ValueError:
        wanted = {int: "a whole number", float: "a number"}.get(kind, "valid JSON")
        raise ConfigError(f"{flag(setting.name)} must be {wanted}; got {value!r}.") from None
