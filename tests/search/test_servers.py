"""Servers that limit, cut off, overflow or echo: the LLM search waits, or stops and says why."""

import gzip
import json
import logging
import time
import tracemalloc
from email.utils import formatdate
from urllib.parse import quote

import pytest

from tests.search.server import QUADRATIC, completion
from tests.search.test_llm import X, Y, searcher
from tnlearn.search import LLMError
from tnlearn.search.llm import providers
from tnlearn.search.llm.providers import read_config

FOUND = "3@x**2 + 2@x + 0.1"
QUOTA = (429, {"error": {"code": "insufficient_quota", "message": "Allocated quota exceeded"}})


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("form", ["seconds", "date"])
def test_a_long_wait_stops_the_search_and_says_so(serve, status, form):
    asked = "300" if form == "seconds" else formatdate(time.time() + 3600, usegmt=True)
    server = serve(*[QUADRATIC] * 4, (status, {}, {"retry-after": asked}))
    found = searcher(server, 20, 4, {"max_retries": 2})
    with pytest.raises(LLMError, match=r"cut short.*a wait of 3\d+ s.*'timeout'"):
        found.fit(X, Y)
    assert found.neuron == FOUND and len(server.requests) <= 8


@pytest.mark.parametrize("retries", [0, 1])
def test_a_short_wait_holds_back_retries_and_later_rounds(serve, retries):
    times = []

    def timed(step):
        return lambda _: times.append(time.monotonic()) or step

    server = serve(timed((429, {}, {"retry-after": "0.4"})), timed(QUADRATIC))
    assert searcher(server, 2, config={"max_retries": retries}).fit(X, Y).neuron == FOUND
    assert times[1] - times[0] >= 0.4


@pytest.mark.parametrize("failure", [(429, {}), (500, {}), QUOTA, lambda handler: None])
def test_a_server_that_stops_answering_stops_the_search(serve, failure):
    server = serve(QUADRATIC, QUADRATIC, failure)
    found = searcher(server, 20, 2)
    with pytest.raises(LLMError, match="cut short: every request of 3 rounds"):
        found.fit(X, Y)
    assert found.neuron == FOUND and len(server.requests) == 8


def test_a_quota_passes_except_at_openai(serve, monkeypatch):
    assert searcher(serve(QUOTA, QUADRATIC), config={"max_retries": 1}).fit(X, Y).neuron == FOUND
    server = serve(QUOTA)
    monkeypatch.setitem(providers.PROVIDERS, "openai", server.url)
    with pytest.raises(LLMError, match="no balance"):
        searcher(server, config={"model": "openai/m", "api_key": "k"}).fit(X, Y)


def test_deepseek_thinks_only_if_asked(serve, monkeypatch):
    def sent(model="deepseek/deepseek-flash", **config):
        return read_config({"model": model, "api_key": "k", **config}).request["extra_body"]

    mine = {"seed": 1}
    assert sent(extra_body=mine) == {"seed": 1, "thinking": {"type": "disabled"}} and mine == {"seed": 1}
    for asked in ({"thinking": {"type": "enabled"}}, {"reasoning_effort": "low"}):
        assert sent(extra_body=asked) == asked
    assert sent("deepseek/deepseek-reasoner") == sent("blt/deepseek-flash") == {}
    server = serve(QUADRATIC)
    monkeypatch.setitem(providers.PROVIDERS, "deepseek", server.url)
    searcher(server, config={"model": "deepseek/m", "api_key": "k"}).fit(X, Y)
    assert server.requests[0]["thinking"] == {"type": "disabled"}


@pytest.mark.parametrize("text", [None, "<think>First", "Let us consider the"])
def test_a_first_round_that_is_all_cut_off_stops(serve, text):
    server = serve((200, completion(text, "length")))
    with pytest.raises(LLMError, match="cut off; raise max_tokens"):
        searcher(server, 20, 3).fit(X, Y)
    assert len(server.requests) == 3


def test_a_formula_before_the_cut_is_used(serve):
    assert searcher(serve((200, completion(f"{QUADRATIC}\nIt has a", "length"))), 2).fit(X, Y).neuron == FOUND


def test_content_in_parts(serve):
    parts = [
        {"type": "text", "text": QUADRATIC[:9]},
        {"type": "thinking", "thinking": [{"type": "text", "text": "return x"}]},
        {"type": "text", "text": QUADRATIC[9:]},
    ]
    assert searcher(serve((200, completion(parts)))).fit(X, Y).neuron == FOUND


@pytest.mark.parametrize("status", [200, 500])
def test_an_endless_reply_is_given_up(serve, status):
    def flood(handler):
        handler.send_response(status)
        handler.end_headers()
        for _ in range(600):
            handler.wfile.write(b" " * (1 << 20))

    found = searcher(serve(QUADRATIC, QUADRATIC, flood), 1).fit(X, Y)
    tracemalloc.start()
    found.set_params(max_iterations=2).fit(X, Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert found.history_[1]["failures"] == [
        "the reply is longer than 4 MB" if status == 200 else "HTTP 500: {}"
    ]


def test_a_reply_that_is_compressed_unasked_is_read(serve):
    packed = gzip.compress(json.dumps(completion(QUADRATIC)).encode())
    assert searcher(serve((200, packed, {"content-encoding": "gzip"}))).fit(X, Y).neuron == FOUND


KEY = 'sk-a/b+SECRETSECRET"=&9'


@pytest.mark.parametrize(
    "echo",
    [
        KEY,
        KEY[:-5],
        json.dumps(KEY).replace("/", "\\/"),
        json.dumps(json.dumps(KEY).replace("/", "\\/")),
        json.dumps(KEY).replace("+", "\\u002B"),
        quote(KEY),
    ],
)
def test_an_echoed_key_is_in_no_log_or_error(serve, caplog, echo):
    caplog.set_level(logging.DEBUG)
    body, headers = f'{{"error": "bad {echo}'.encode(), {"x-request-id": echo, "x-key": echo}
    server = serve((200, completion(f"not {echo}"), headers), (200, body), (500, body), (401, body, headers))
    with pytest.raises(LLMError, match="refused the key") as caught:
        searcher(server, 4, config={"api_key": KEY}).fit(X, Y)
    assert "x-key" in caplog.text and "SECRET" not in f"{caught.value} {caplog.text}"
