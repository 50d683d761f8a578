"""Keyword arguments as `key:value` words. Values are read as literals, and nothing is ever evaluated."""

from __future__ import annotations

import ast
import json
import keyword
import math
import os
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from shmvec.cli.arguments import BadUsage

_CONSTANTS = {"true": True, "false": False, "null": None, "nan": math.nan}
_CONSTANTS |= dict.fromkeys(["inf", "infinity"], math.inf)
# Each is a constant to some people and text to others. As text, all of them would count as true.
_AMBIGUOUS = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "None"}
# How a value begins that was not meant as text: a bracket, any kind of quote, a call, or a library's name.
_CODE = re.compile(r"""[\[({'"\u2018\u2019\u201c\u201d]|[\w.]+\(|lambda\b.*:|(np|numpy|math)\.""")
_ARITHMETIC = re.compile(r"[-+]?[\d.]+(e-?\d+)?(\s*(\*\*|[-+*/])\s*-?[\d.]+(e-?\d+)?)+")
# A constant or a number, and then another keyword. As text, "false,size:8" would count as true.
_JOINED = re.compile(r"(true|false|none|null|[-+]?[\d.]+(e-?\d+)?)[,;\s]+[a-z_]\w*[:=]", re.IGNORECASE)
_ONLY_LITERALS = "values are numbers, strings, true, false, None, and lists, tuples and dicts of those"


def parse_keywords(words: Iterable[str], flag: str) -> dict[str, Any]:
    """Each word is split at its first colon. If a key comes twice, the last one counts."""
    keywords = {}
    for word in words:
        key, colon, text = (part.strip() for part in word.partition(":"))
        if not (colon and key.isidentifier()):
            raise BadUsage(f"{flag}: expected key:value, got {word!r}; {_advice(word, flag)}")
        if not text:
            raise BadUsage(f"{flag}: {key} has no value; write {key}:VALUE, with no space after the colon")
        try:
            keywords[key] = _parse(text)
        except ValueError as error:
            as_text = shlex.quote(f"{key}:{json.dumps(text, ensure_ascii=False)}")
            raise BadUsage(f"{flag}: {key} is {text!r}: {error}. For text, write {as_text}") from None
    return keywords


def _advice(word: str, flag: str) -> str:
    key, equals, text = word.partition("=")
    if equals and key.isidentifier() and word.isprintable():
        return f"write {shlex.quote(f'{key}:{text}')}"
    if flag == "--env-wrapper":
        return f"quote a value that has spaces, and give each wrapper its own {flag}"
    return f"quote a value that has spaces, and put ENV before {flag}"


def _parse(text: str) -> Any:
    if text.isidentifier() and not text.isascii():  # Python's parser would normalise its characters.
        return text
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes and of `1in`.
            node = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        node = None
    if node is not None and ast.get_source_segment(text, node) == text:  # Or a # has begun a comment.
        try:
            value = _value(node)
            if not (isinstance(value, tuple) and text[0] != "(" and any(map(_is_word, ast.walk(node)))):
                return value
        except (TypeError, RecursionError):
            pass
    if _CODE.match(text):
        raise ValueError(f"that is no complete literal, and nothing is evaluated; {_ONLY_LITERALS}")
    if _ARITHMETIC.fullmatch(text):
        raise ValueError("nothing is evaluated, so write the result")
    if _JOINED.match(text):
        raise ValueError("give each key:value as a word of its own, with spaces between and no commas")
    # A shell expands a tilde only at the start of a word.
    return os.path.expanduser(text) if text.startswith("~/") else text


def _value(node: ast.expr | None) -> Any:
    """As `ast.literal_eval`, with JSON's constants and `dict(a=1)`. Raises TypeError for all else."""
    match node:
        case ast.Constant(value) if value is None or isinstance(value, int | float | str | bytes):
            return value
        case ast.Name(word) if constant := _AMBIGUOUS.get(word.lower()):
            raise ValueError(f"{word} may be a constant or text; for the constant, write {constant}")
        case ast.Name(word):  # Inside brackets, the shell may have taken its quotes.
            return _CONSTANTS.get(word.lower(), word)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return -_value(operand) if isinstance(sign, ast.USub) else +_value(operand)
        case ast.List(items):
            return list(map(_value, items))
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.Set(items):
            return set(map(_value, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
        case ast.Call(ast.Name("dict"), [], items) if all(item.arg for item in items):
            return {item.arg: _value(item.value) for item in items}
    raise TypeError(node)


def _is_word(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id.lower() not in _CONSTANTS


def keywords_source(keywords: Mapping[str, Any]) -> list[str]:
    """The arguments as they are written in a call."""
    return [
        f"**{_source({key: value})}" if keyword.iskeyword(key) else f"{key}={_source(value)}"
        for key, value in keywords.items()
    ]


def _source(value: Any) -> str:
    """`repr`, but for the numbers that have no literal."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_source(key)}: {_source(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple | set):
        brackets = {list: "[]", tuple: "()", set: "{}"}[type(value)]
        comma = "," * (isinstance(value, tuple) and len(value) == 1)
        return brackets[0] + ", ".join(map(_source, value)) + comma + brackets[1]
    return repr(value)
