"""Qwen3-Coder's and Qwen3.5's calls: <function=f><parameter=key>value</parameter></function>."""

import ast
import json
from typing import Any

from fleetwing.text.formats.json_calls import Hermes
from fleetwing.text.formats.reader import Reader, Steps
from fleetwing.text.formats.writer import Writer, load

_ENDS = ("\n</parameter>", "</parameter>")


class QwenXml(Hermes):
    """A constrained call is written in Hermes' JSON, where a whole schema can be enforced."""

    def read_call(self, reader: Reader, out: Writer) -> Steps[bool]:
        if not (yield from reader.after_space("<function=")):
            return (yield from super().read_call(reader, out))
        name, marker = yield from reader.collect(">", "\n")
        if marker != ">" or not name.strip():
            return False
        out.start_call(name.strip())
        schema, separator = out.tools.get(name.strip(), {}), "{"
        while (yield from reader.after_space("<parameter=")):
            key, marker = yield from reader.collect(">")
            if marker is None:
                return False
            out.arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            yield from reader.take("\n")
            types = _types(schema.get("properties", {}).get(key), schema)
            if not (yield from _read_value(reader, out, types)):
                return False
        if not (yield from reader.after_space("</function>")):
            yield from reader.skip_space()
            return False
        out.arguments("{}" if separator == "{" else "}")
        out.end_call()
        return (yield from self.read_closer(reader))


def _read_value(reader: Reader, out: Writer, types: set[str]) -> Steps[bool]:
    """The text does not say whether 5 is a number or a string; the schema does."""
    if types == {"string"}:
        out.arguments('"')
        if (yield from reader.until(_ENDS, out.string_part)) is None:
            return False
        out.arguments('"')
        return True
    text, marker = yield from reader.collect(*_ENDS)
    if marker is None:
        return False
    spelled = text.strip()
    if (value := load(spelled)) is ...:
        value = load(spelled := _from_python(spelled))
    fits = "string" not in types or not types.isdisjoint(_JSON_TYPES.get(type(value), ()))
    out.arguments(spelled if value is not ... and fits else json.dumps(text, ensure_ascii=False))
    return True


def _from_python(text: str) -> str:
    """Some templates showed the model its values as Python prints them: True, {'a': None}."""
    try:
        return json.dumps(ast.literal_eval(text), ensure_ascii=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ""


_JSON_TYPES = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
}


def _types(schema: Any, root: dict[str, Any], depth: int = 8) -> set[str]:
    """The JSON types that a schema names; none if it leaves them open."""
    if not isinstance(schema, dict) or not depth:
        return set()
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _types(target, root, depth - 1)
    named = schema.get("type")
    types = {str(kind) for kind in named} if isinstance(named, list) else {str(named or "")} - {""}
    for key in ("anyOf", "oneOf", "allOf"):
        for option in schema[key][:8] if isinstance(schema.get(key), list) else ():
            types |= _types(option, root, depth // 2)
    for value in schema["enum"] if not types and isinstance(schema.get("enum"), list) else ():
        types.update(_JSON_TYPES.get(type(value), ("string",)))
    return types
