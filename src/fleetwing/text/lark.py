"""Assembles an llguidance grammar out of Lark rules, JSON schemas and users' own grammars."""

import json
from collections.abc import Mapping, Set
from functools import lru_cache
from typing import Any

from fleetwing.core.errors import RequestError
from fleetwing.core.params import StructuredOutputsParams

MAX_GRAMMAR_BYTES = 2**20

# Room to indent by any common style, but a model cannot pad for ever. The options replace any
# that came with the schema, where `lenient` would let keywords go unenforced.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\r?\n(\x20{0,32}|\t{0,8})"}
ANYTHING = "<[*]>*"  # Unlike TEXT, it takes special tokens too.
_TERMINALS = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,4}/"]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """Each method returns an expression for use in further rules."""

    def __init__(self, added_tokens: Mapping[str, int], special: Set[int] = frozenset()) -> None:
        self._added, self._special = added_tokens, special
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def marker(self, text: str) -> str:
        """A marker is one added token in most models, and ordinary text in the rest."""
        return f"<[{self._added[text]}]>" if text in self._added else literal(text)

    def is_token(self, marker: str) -> bool:
        return marker in self._added

    def text_through(self, marker: str, most: int | None = None) -> str:
        """Any text, of at most `most` tokens, and then `marker`."""
        if marker in self._added:
            text = "TEXT" if most is None else self.tokens_but([marker], most, special=False)
            return f"{text} {self.marker(marker)}"
        end = literal(marker)
        if most is None:
            return self.rule(f"TEXT {end}", "[lazy]")
        if most == 0:
            return end
        # At its limit a terminal is dropped if another goes on, and else counts as matched.
        cut = self.rule(f"TEXT & ~(TEXT {end} TEXT)", f"[max_tokens={most}]")
        if most == 1:
            return f"{cut} {end}"
        return f"({self.rule(f'TEXT {end}', f'[lazy, max_tokens={most - 1}]')} | {cut} {end})"

    def tokens_but(self, markers: list[str], most: int | None, *, special: bool = True) -> str:
        """Any run of at most `most` tokens without these markers, each of which is a token."""
        if most == 0:
            return ""
        barred = {self._added[marker] for marker in markers}.union(() if special else self._special)
        times = "*" if most is None else f"{{0,{most}}}"
        return f"<[^{','.join(map(str, sorted(barred)))}]>{times}"

    def schema(self, schema: Any, field: str) -> str:
        if isinstance(schema, str):
            try:
                schema = json.loads(schema)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"{field} is not JSON: {error}.", field=field) from None
        if not isinstance(schema, dict):
            raise RequestError(f"{field} must be a JSON schema, as an object.", field=field)
        return self._part({"json_schema": schema | {"x-guidance": _JSON_OPTIONS}}, field)

    def constraint(self, wanted: StructuredOutputsParams, field: str) -> str:
        from llguidance import gbnf_to_lark, regex_to_lark

        if wanted.json is not None or wanted.json_object:
            return self.schema({"type": "object"} if wanted.json is None else wanted.json, field)
        if wanted.choice is not None:
            choices = wanted.choice if isinstance(wanted.choice, list | tuple) else ()
            if not choices or not all(isinstance(choice, str) for choice in choices):
                raise RequestError("choice must be a list of strings, not empty.", field=field)
            source = "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices))
            return self._part({"lark_grammar": source}, field)
        text = wanted.grammar if wanted.regex is None else wanted.regex
        if not isinstance(text, str) or not text.strip():
            raise RequestError("A regex or a grammar must be a string, not empty.", field=field)
        _check_size(len(text), field)
        try:
            if wanted.regex is not None:
                source = f"start: /{regex_to_lark(text, 'd')}/"
            else:
                source = gbnf_to_lark.any_to_lark(text)
        except Exception as error:  # The converter raises the base class itself.
            raise RequestError(f"{field} is invalid: {str(error)[:400]}", field=field) from None
        return self._part({"lark_grammar": source}, field)

    def finish(self, start: str) -> str:
        if len(self._parts) == 1 and start == "@part_0":
            return json.dumps({"grammars": self._parts})
        source = "\n".join([f"start: {start}", *self._rules, *_TERMINALS])
        grammar = json.dumps({"grammars": [{"lark_grammar": source}, *self._parts]})
        _check_size(len(grammar), "tools")
        return grammar

    def _part(self, part: dict[str, Any], field: str) -> str:
        try:
            alone = json.dumps({"grammars": [part]}, allow_nan=False, ensure_ascii=False)
            _check_size(len(alone.encode()), field)
        except RequestError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{field} is not plain JSON: {error}.", field=field) from None
        if fault := _fault(alone):
            raise RequestError(f"{field} cannot be enforced: {fault[:400]}", field=field)
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **part})
        return f"@{name}"


def _check_size(size: int, field: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(
            f"{field} takes {size:,} bytes; the limit is {MAX_GRAMMAR_BYTES:,}.", field=field
        )


@lru_cache(maxsize=128)
def _fault(grammar: str) -> str:
    """Why a grammar does not compile, or compiles only in part; "" if it is sound."""
    from llguidance import LLMatcher

    try:
        _, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        return str(error)
    fault = " ".join(messages).strip()
    return "" if "no tokenizer" in fault else fault  # The engine checks names of special tokens.
