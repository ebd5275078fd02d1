"""Quotes users' text for submit descriptions and constraints, so that it arrives verbatim or is refused by name."""

from __future__ import annotations

import itertools
import re
import sys
from typing import Iterable, Mapping

from .errors import ConfigurationError
from .values import excerpt

#: Linux refuses to start a program with a longer argument or variable.
MAX_WORD_BYTES = 128 * 1024 - 1
#: Expands to nothing. It keeps a final backslash from joining lines, and spaces from being stripped.
NOTHING = "$(pl_nothing)"

_UNSENDABLE = re.compile("[\n\r\0\ud800-\udfff]")
_MACRO = re.compile(r"\$(?=\w*\()")
# At match time HTCondor takes dollars in pairs, so only an even number of them starts a substitution.
_MATCH_TIME = re.compile(r"(?<!\$)((?:\$\$)+)\(")
_UNESCAPABLE = re.compile(r"(?i)\$\$\(|\$\(DOLLAR\)")


def refusal_of(what: str, text: str, why: str) -> ConfigurationError:
    return ConfigurationError(f"{what} {excerpt(repr(text))} {why}")


def check_text(what: str, text: str, shown: str | None = None) -> None:
    shown = text if shown is None else shown
    if _UNSENDABLE.search(text):
        raise refusal_of(
            what, shown, "holds a line break, a NUL or bytes that are not UTF-8, which HTCondor cannot carry"
        )
    if len(text) > MAX_WORD_BYTES // 4 and len(text.encode()) > MAX_WORD_BYTES:
        raise refusal_of(what, shown, f"is longer than the limit of {MAX_WORD_BYTES} bytes")


def _word(word: str) -> str:
    # Macros are expanded inside quotes too. Every one has a "(" right after its name, so a quote goes between them.
    if "(" not in word:
        return "'" + word.replace("'", "''") + "'"
    return "(".join(piece and "'" + piece.replace("'", "''") + "'" for piece in word.split("("))


def quote_string(text: str) -> str:
    """Return a ClassAd string for a constraint or an attribute. Those use the old syntax, which escapes only quotes."""
    check_text("The text", text)
    if text.endswith("\\"):
        raise refusal_of("The text", text, "ends in a backslash, which a ClassAd constraint cannot match")
    return '"' + text.replace('"', '\\"') + '"'


def quote_arguments(arguments: Iterable[str]) -> str:
    """Return the value of My.Arguments.

    A submit description cannot hold a line break, so the value is then an expression that puts each one back.
    """
    words = []
    for argument in arguments:
        check_text("The argument", argument.replace("\n", " ").replace("\r", " "), argument)
        words.append(_word(argument))
    value = '"' + " ".join(words).replace('"', '\\"') + '"'
    for character, escape in (("\n", r"\n"), ("\r", r"\r")):
        if character in value:
            stand_in = next(name for name in (f"<{escape[1]}{n}>" for n in itertools.count()) if name not in value)
            # Only `eval` reads the syntax in which a string has escapes.
            value = rf'replaceAll("{stand_in}", {value.replace(character, stand_in)}, eval("\"{escape}\""))'
    return value


def quote_environment(variables: Mapping[str, str], existing: str = "") -> str:
    """Add variables to a destination's own `environment`. My.Environment would discard what getenv brings."""
    if existing.startswith('"') and existing.endswith('"'):
        words = [existing[1:-1]]
    else:
        pairs = (pair.strip().partition("=") for pair in existing.split(";") if pair.strip())
        words, variables = [], {**{name: value for name, _, value in pairs}, **variables}
    for name, value in variables.items():
        if not re.fullmatch(r"[^\s='\"$(\0\ud800-\udfff]+", name):
            raise refusal_of("The environment variable", name, "has a name that HTCondor cannot carry")
        check_text("The environment variable", value, name)
        # HTCondor joins the pieces again before it looks for $$(...) at match time.
        escaped = _MATCH_TIME.sub(r"\1(DOLLARDOLLAR)(", value) if "$$(" in value else value
        words.append(f"{name}={_word(escaped)}".replace('"', '""'))
    return '"' + " ".join(words) + '"'


def quote_path(path: str, what: str = "The path") -> str:
    """Return the value of a command that takes one absolute path."""
    check_text(what, path)
    if not path.isascii() and sys.getfilesystemencoding() != "utf-8":
        raise refusal_of(what, path, "would name another file, because HTCondor gets it in UTF-8: use a UTF-8 locale")
    if "\\" in path and re.search(r"\\[\\/]|/\\", path):
        raise refusal_of(
            what, path, "has a backslash next to a slash or another one, and HTCondor would drop one of them"
        )
    if "$" in path:
        if _UNESCAPABLE.search(path):
            raise refusal_of(what, path, "holds $$( or $(DOLLAR), which HTCondor would expand")
        path = _MACRO.sub("$(DOLLAR)", path)
    return protect_end(path)


def quote_stream(path: str, transferred: bool, spooled: bool) -> str:
    """Return the value of `output` or `error`. File transfer puts it into a list of renamings without escaping it."""
    if spooled and re.search(r"[ =;\\\t\a\b\f\v]", path):
        raise refusal_of(
            "The path", path, "holds whitespace, =, ; or a backslash: spooled output would not come back to it"
        )
    if transferred and (";" in path or protect_end(path) != path):
        why = "holds a semicolon or ends in a space or backslash, which needs should_transfer_files = NO"
        raise refusal_of("The path", path, why)
    return quote_path(path)


def protect_end(value: str) -> str:
    return value + NOTHING if value[-1:] == "\\" or value[-1:].isspace() else value
