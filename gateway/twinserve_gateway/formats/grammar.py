"""Writes the llguidance grammar of a reply, which the parser then reads without fail."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from twinserve_gateway.formats.calls import Schema, is_any_string, properties
from twinserve_gateway.formats.syntax import (
    KEY_CLOSE,
    KEY_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    VALUE_CLOSE,
    VALUE_OPEN,
    CallSyntax,
    Thinking,
)

# With unbounded whitespace, a model that is denied the token it wants can emit spaces for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NEWLINES = r"/\n{1,2}/?"
_ANY_TEXT = "/(?s:.*)/"


class GrammarWriter:
    """Writes one grammar. Each method returns a Lark expression, and may add rules that it uses."""

    def __init__(self, tokens: Mapping[str, int], special: frozenset[str]) -> None:
        """`tokens` are the marks that are one token. Those in `special` match no Lark text."""
        self._tokens = tokens
        self._special = special
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._rules: dict[str, str] = {}

    def reply(self, thinking: Thinking, answers: list[str], banned: str) -> str:
        """The whole grammar: any reasoning that lacks `banned`, and then one of the answers."""
        reasoning = ""
        if thinking is not Thinking.NEVER:
            reasoning = f"{self._until(THINK_CLOSE, banned)} {_NEWLINES}"
        if thinking is Thinking.ALLOWED:
            reasoning = f"({_NEWLINES} {self._text(THINK_OPEN)} {reasoning})?"
        rules = (f"{name}{definition}" for definition, name in self._rules.items())
        return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *rules])

    def content(self, body: str) -> str:
        """From a Lark rule body."""
        if body.startswith("%json"):
            return self._json(json.loads(body.removeprefix("%json")))
        return self._rule(body)

    def calls(self, syntax: CallSyntax, schemas: Mapping[str, Schema], *, parallel: bool) -> str:
        first = self._text(syntax.first)
        if syntax.other_first:
            first = f"({first} | {self._text(syntax.other_first)})"
        return f"{first} {self._any_call(syntax, schemas)} {self._rest(syntax, schemas, parallel)}"

    def text_then_calls(
        self, syntax: CallSyntax, schemas: Mapping[str, Schema], *, parallel: bool
    ) -> str:
        """Any text, but once it opens a call, only calls.

        A lazy rule wins as soon as it matches. Banning the marks from the text instead would
        exhaust llguidance's lexer.
        """
        text = self._text_without()
        leads = [first + syntax.before_name for first in (syntax.first, syntax.other_first, "")]
        openings = []
        for mark in *syntax.section_openers, *syntax.openers:
            lead = next((each for each in leads if each.startswith(mark)), syntax.before_name)
            call = self._any_call(replace(syntax, before_name=lead.removeprefix(mark)), schemas)
            opening = f"{text} {self._text(mark)}" if mark in self._special else self._until(mark)
            openings.append(f"{opening} {call}")
        if syntax.bare_opener:
            openings += [self._bare_call(syntax, *tool) for tool in schemas.items()]
        return f"{text} | ({' | '.join(openings)}) {self._rest(syntax, schemas, parallel)}"

    def _bare_call(self, syntax: CallSyntax, name: str, schema: Schema) -> str:
        """JSON that starts the answer is a call once it names a tool."""
        parts = [*dict.fromkeys([syntax.bare_opener, "{"]), '"name"', ":", f'"{name}"']
        head = self._rule(" ".join(rf"/\s*/ {_literal(part)}" for part in parts), options="[lazy]")
        rest = replace(syntax, before_name="", before_arguments=syntax.before_arguments[1:])
        return f"{head} {self._call(rest, '', schema)}"

    def _rest(self, syntax: CallSyntax, schemas: Mapping[str, Schema], parallel: bool) -> str:
        """What follows the first call."""
        if not parallel or syntax.one_call_per_turn:
            return self._text(syntax.last)
        between = _NEWLINES if syntax.tagged else self._text(syntax.between)
        return f"({between} {self._any_call(syntax, schemas)})* {self._text(syntax.last)}"

    def _any_call(self, syntax: CallSyntax, schemas: Mapping[str, Schema]) -> str:
        return self._rule(" | ".join(self._call(syntax, *tool) for tool in schemas.items()))

    def _call(self, syntax: CallSyntax, name: str, schema: Schema) -> str:
        if syntax.numbered_ids:
            head = self._text(f"{syntax.before_name}{name}:")
            head += f" /[0-9]{{1,4}}/ {self._text(syntax.before_arguments)}"
        else:
            head = self._text(syntax.before_name + name + syntax.before_arguments)
        if syntax.tagged:
            arguments = self._tagged_arguments(schema)
        else:
            arguments = self._json({**schema, "type": "object"})
        return f"{head} {arguments} {self._text(syntax.after_arguments)}"

    def _tagged_arguments(self, schema: Schema) -> str:
        required = schema.get("required", [])
        if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
            raise ValueError("a schema's `required` must be a list of strings")
        listed = properties(schema)
        arguments = []
        for key in dict.fromkeys([*listed, *required]):
            value = self._tagged_value(listed.get(key, {}), schema)
            arguments.append(
                f"({_NEWLINES} {self._text(KEY_OPEN + key + KEY_CLOSE)} {_NEWLINES} "
                f"{self._text(VALUE_OPEN)} {value})" + ("" if key in required else "?")
            )
        return " ".join([*arguments, _NEWLINES])

    def _tagged_value(self, schema: Any, root: Schema) -> str:
        if is_any_string(schema):
            return self._until(VALUE_CLOSE)
        if isinstance(schema, dict):
            choices = schema.get("enum")
            if _are_words(choices):
                return f"({' | '.join(self._text(word + VALUE_CLOSE) for word in choices or ())})"
            schema = {key: root[key] for key in ("$defs", "definitions") if key in root} | schema
        # Any other string is written in quotes, so that the whole of its schema holds.
        return f"{self._json(schema)} {self._text(VALUE_CLOSE)}"

    def _json(self, schema: Any) -> str:
        if schema is True:
            schema = {}
        if isinstance(schema, dict):
            schema = schema | {"x-guidance": _JSON_STYLE}
        return self._rule(f"%json {json.dumps(schema)}")

    def _text(self, text: str) -> str:
        """Exactly this text, with each mark as the one token that the model knows it by."""
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else _literal(part)
            for part in self._token.split(text)
            if part
        )

    def _until(self, mark: str, banned: str = "") -> str:
        """Any text that lacks `banned`, up to and with the first `mark`."""
        if mark in self._special:
            return f"{self._text_without(mark, banned)} {self._text(mark)}"
        return self._rule(f"{self._text_without(banned)} {_literal(mark)}", options="[lazy]")

    def _text_without(self, *marks: str) -> str:
        bans = (f" & ~({_ANY_TEXT} {_literal(mark)} {_ANY_TEXT})" for mark in marks if mark)
        return self._rule(_ANY_TEXT + "".join(bans), prefix="TEXT")

    def _rule(self, body: str, *, options: str = "", prefix: str = "rule") -> str:
        """Equal rules get one name. An upper-case name makes a terminal."""
        return self._rules.setdefault(f"{options}: {body}", f"{prefix}_{len(self._rules)}")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _are_words(choices: Any) -> bool:
    """Whether these are strings that no reader could take for JSON or for a tag."""
    word = re.compile(r"(?!true$|false$|null$|NaN$|Infinity$)[^\W\d][^<]*(?<!\s)")
    return (
        isinstance(choices, list)
        and bool(choices)
        and all(isinstance(choice, str) and word.fullmatch(choice) for choice in choices)
    )
