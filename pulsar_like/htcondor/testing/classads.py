"""Evaluates the part of the ClassAd language that constraints and job policies use.

A value is a Python bool, int, float, str or list. None stands for `undefined`, and ERROR for `error`.
"""

from __future__ import annotations

import functools
import json
import operator
import re
from typing import Any, Callable, Dict, Mapping, NamedTuple

ERROR = object()
_NUMBERS = (bool, int, float)
_DEEPEST_REFERENCE = 40
# This is the syntax of constraints and submit files, in which a backslash escapes only a quote.
_TOKEN = re.compile(r'"(?:\\"|[^"])*"|\d+\.?\d*(?:[eE][-+]?\d+)?|[A-Za-z_][\w.]*|=[?!]=|[<>=!]=|&&|\|\||\?:|\S')
_CONSTANTS = {"true": True, "false": False, "undefined": None, "error": ERROR}


class Scope(NamedTuple):
    """What an expression can refer to. The keys of both ads are in lower case."""

    my: Mapping[str, Any]
    target: Mapping[str, Any]
    now: float
    depth: int = 0


Compiled = Callable[[Scope], Any]


class Expression(NamedTuple):
    text: str
    evaluate: Compiled


@functools.lru_cache(maxsize=8192)
def parse(text: str) -> Expression:
    """Raises ValueError if the text is no expression, or uses a function that is not known here."""
    parser = _Parser(text)
    compiled = parser.expression()
    parser.expect("")
    return Expression(text, compiled)


@functools.lru_cache(maxsize=8192)
def parse_value(text: str) -> Any:
    """Return what an ad stores for this text: the value of a literal, or else an Expression."""
    expression, tokens = parse(text), _TOKEN.findall(text.lstrip("-"))
    literal = len(tokens) == 1 and (tokens[0][0] in '"0123456789' or tokens[0].lower() in ("true", "false"))
    return expression.evaluate(Scope({}, {}, 0)) if literal else expression


def is_true(value: Any) -> bool:
    return type(value) in _NUMBERS and bool(value)


def _reference(name: str) -> Compiled:
    prefix, _, key = name.rpartition(".")

    def look_up(scope: Scope) -> Any:
        mine = prefix == "my" or (not prefix and key in scope.my)
        value = (scope.my if mine else scope.target).get(key)
        if type(value) is not Expression:
            return value
        my, target = (scope.my, scope.target) if mine else (scope.target, scope.my)
        if scope.depth > _DEEPEST_REFERENCE:
            return None
        return value.evaluate(Scope(my, target, scope.now, scope.depth + 1))

    return look_up


def _strict(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that an undefined argument makes it undefined, and a wrong one an error."""

    def call(*values: Any) -> Any:
        if ERROR in values:
            return ERROR
        try:
            return None if None in values else function(*values)
        except (TypeError, ValueError, AttributeError, ZeroDivisionError, re.error):
            return ERROR

    return call


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    return _strict(lambda *values: function(*values) if all(type(v) in _NUMBERS for v in values) else ERROR)


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def compare(left: Any, right: Any) -> Any:
        if type(left) in _NUMBERS and type(right) in _NUMBERS:
            return function(left, right)
        return function(left.lower(), right.lower())

    return _strict(compare)


def _identical(left: Any, right: Any) -> bool:
    return type(left) is type(right) and bool(left == right)


def _divide(left: Any, right: Any) -> Any:
    return left / right if float in (type(left), type(right)) else int(left / right)


def _regexp(pattern: str, text: str, options: str = "") -> bool:
    # Python has no possessive `(...)?+` before 3.11.
    pattern = re.sub(r"\(([^()]*)\)\?\+", r"(?:(?:\1)|(?!\1))", pattern)
    return bool(re.search(pattern, text, re.IGNORECASE if "i" in options.lower() else 0))


def _text(value: Any) -> str:
    return str(value).lower() if type(value) is bool else str(value)


def _unparse(value: Any) -> str:
    return value.text if isinstance(value, Expression) else _text(value)


def _choice(condition: Compiled, yes: Compiled, no: Compiled) -> Compiled:
    def choose(scope: Scope) -> Any:
        value = condition(scope)
        if type(value) in _NUMBERS:
            return yes(scope) if value else no(scope)
        return None if value is None else ERROR

    return choose


def _logical(decisive: bool, left: Compiled, right: Compiled) -> Compiled:
    """Make `||` if `decisive` is true, and otherwise `&&`. A decisive side wins over an undefined one."""

    def combine(scope: Scope) -> Any:
        result: bool | None = not decisive
        for side in (left, right):
            value = side(scope)
            if value is None:
                result = None
            elif type(value) not in _NUMBERS:
                return ERROR
            elif bool(value) is decisive:
                return decisive
        return result

    return combine


def _apply(function: Callable[..., Any], *arguments: Compiled) -> Compiled:
    if len(arguments) == 2:
        left, right = arguments
        return lambda scope: function(left(scope), right(scope))
    return lambda scope: function(*[argument(scope) for argument in arguments])


_equal = _comparison(operator.eq)
#: The binary operators, from those that bind least to those that bind most.
_LEVELS = ("||", "&&", "== != =?= =!= is isnt", "< <= > >=", "+ -", "* / %", "?:")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_BINARY: Dict[str, Callable[..., Any]] = {
    "==": _equal,
    "!=": _comparison(operator.ne),
    **dict.fromkeys(("=?=", "is"), _identical),
    **dict.fromkeys(("=!=", "isnt"), lambda left, right: not _identical(left, right)),
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
    "+": _arithmetic(operator.add),
    "-": _arithmetic(operator.sub),
    "*": _arithmetic(operator.mul),
    "/": _arithmetic(_divide),
    "%": _arithmetic(lambda left, right: left - right * int(left / right)),
    "?:": lambda left, right: right if left is None else left,
}
_UNARY = {"!": _arithmetic(operator.not_), "-": _arithmetic(operator.neg)}
_FUNCTIONS: Dict[str, Callable[..., Any]] = {
    "isundefined": lambda value: value is None,
    "iserror": lambda value: value is ERROR,
    "isstring": lambda value: type(value) is str,
    "isinteger": lambda value: type(value) is int,
    "int": _strict(lambda value: int(float(value))),
    "real": _strict(float),
    "string": _strict(_text),
    "strcat": _strict(lambda *values: "".join(map(_text, values))),
    "size": _strict(len),
    "min": _strict(min),
    "max": _strict(max),
    "member": _strict(lambda value, values: any(_equal(value, other) is True for other in values)),
    "stringlistmember": _strict(lambda item, items: item in re.split("[ ,]+", items)),
    "replaceall": _strict(lambda pattern, text, new: re.sub(pattern, lambda _: new, text)),
    "eval": _strict(json.loads),  # Only a string with escapes is ever given to it.
    "regexp": _strict(_regexp),
}


class _Parser:
    """Turns the text of an expression into a function of a Scope."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = ["", *reversed(_TOKEN.findall(text))]

    def _accept(self, token: str) -> bool:
        found = self._tokens[-1] == token
        if found:
            self._tokens.pop()
        return found

    def expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._error()

    def _error(self) -> ValueError:
        return ValueError(f"Parse error in expression {self._text!r}, at {self._tokens[-1] or 'its end'}")

    def expression(self) -> Compiled:
        condition = self._binary(0)
        if not self._accept("?"):
            return condition
        yes = self.expression()
        self.expect(":")
        return _choice(condition, yes, self.expression())

    def _binary(self, lowest: int) -> Compiled:
        left = self._operand()
        while _PRECEDENCE.get(self._tokens[-1].lower(), -1) >= lowest:
            symbol = self._tokens.pop().lower()
            right = self._binary(_PRECEDENCE[symbol] + 1)
            left = _apply(_BINARY[symbol], left, right) if symbol in _BINARY else _logical(symbol == "||", left, right)
        return left

    def _items(self, end: str) -> list[Compiled]:
        items: list[Compiled] = []
        while not self._accept(end):
            if items:
                self.expect(",")
            items.append(self.expression())
        return items

    def _operand(self) -> Compiled:
        if not re.match(r'".|[\w({!-]', self._tokens[-1]):
            raise self._error()
        token = self._tokens.pop()
        name = token.lower()
        if token in _UNARY:
            return _apply(_UNARY[token], self._operand())
        if token == "(":
            inner = self.expression()
            self.expect(")")
            return inner
        if token == "{":
            return _apply(lambda *values: list(values), *self._items("}"))
        value: Any
        if token[0] == '"':
            value = token[1:-1].replace('\\"', '"')
        elif token[0].isdigit():
            value = int(token) if token.isdigit() else float(token)
        elif name in _CONSTANTS:
            value = _CONSTANTS[name]
        elif name == "unparse" and self._accept("("):
            attribute = self._tokens.pop().lower()
            self.expect(")")
            return lambda scope: _unparse(scope.my.get(attribute, ""))
        else:
            return self._call(name, self._items(")")) if self._accept("(") else _reference(name)
        return lambda scope: value

    def _call(self, name: str, arguments: list[Compiled]) -> Compiled:
        if name == "time":
            return lambda scope: int(scope.now)
        if name == "ifthenelse" and len(arguments) == 3:
            return _choice(*arguments)
        if name not in _FUNCTIONS:
            raise ValueError(f"FakeSchedd cannot evaluate this call of {name}() in {self._text!r}")
        return _apply(_FUNCTIONS[name], *arguments)
