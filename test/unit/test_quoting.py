"""Properties of the quoting. test/pool/test_verbatim.py shows that HTCondor reads it the same way."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.seeded import SEEDED

from pulsar_like.htcondor import ConfigurationError
from pulsar_like.htcondor.core.quoting import (
    MAX_WORD_BYTES,
    quote_arguments,
    quote_environment,
    quote_path,
    quote_string,
)
from pulsar_like.sandbox.pytest_plugin import unavailable

PIECES = [*" \t'\"\\$()#,;=/aé🙂", "$(", "$$(", "$ENV(HOME)", "$(DOLLAR)", "$(x)", "DOLLAR"]
WORDS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@pytest.fixture(scope="module")
def expanded():
    """A value after HTCondor's own parser and macro expansion, which must also leave the next line alone."""
    try:
        import htcondor2
    except ImportError:
        unavailable("no htcondor2")

    def expand(value):
        description = htcondor2.Submit(f"x = macro\nvalue = {value}\nnext = line\n")
        assert description["next"] == "line"
        return description.expand("value")

    return expand


def split(text):
    """Words as the manual's "new syntax" has them: single quotes protect spaces, and two in a row stand for one."""
    words = re.findall(r"(?:'(?:[^']|'')*'|[^\s'])+", text)
    return [re.sub(r"'((?:[^']|'')*)'", lambda quoted: quoted[1].replace("''", "'"), word) for word in words]


@SEEDED
@given(st.lists(WORDS, max_size=4))
def test_arguments_survive(expanded, arguments):
    quoted = quote_arguments(arguments)
    assert expanded(quoted) == quoted and "$$(" not in quoted
    assert split(quoted[1:-1].replace('\\"', '"')) == arguments


@SEEDED
@given(st.dictionaries(st.sampled_from("ABC"), WORDS))
def test_the_environment_survives(expanded, variables):
    quoted = quote_environment(variables)
    assert expanded(quoted) == quoted
    pairs = (word.replace("$$(DOLLARDOLLAR)(", "$$(") for word in split(quoted[1:-1].replace('""', '"')))
    assert dict(pair.split("=", 1) for pair in pairs) == variables


@SEEDED
@given(WORDS)
def test_a_path_survives_or_is_refused_by_name(expanded, name):
    path = f"/data/x{name}"
    try:
        assert expanded(quote_path(path)) == path
    except ConfigurationError as error:
        assert repr(path) in str(error)
        assert re.search(r"\$\$\(|\$\(DOLLAR\)|\\\\|\\/|/\\", path)


NOWHERE = ["\0", "\udce9", "é" * (MAX_WORD_BYTES // 2)]
REFUSED = [(quote, bad) for quote in (quote_path, quote_string) for bad in ("\n", "\r", *NOWHERE)]
REFUSED += [(lambda text: quote_arguments([text]), f"\n{bad}") for bad in NOWHERE]


@pytest.mark.parametrize(("quote", "bad"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_carried_is_refused_briefly_and_without_its_secret(quote, bad):
    with pytest.raises(ConfigurationError, match="--password=") as raised:
        quote(f"--password=hunter2{bad}")
    assert "hunter2" not in str(raised.value) and len(str(raised.value)) < 400
