"""LLMSymRegressor through the real client, against scripted servers on loopback."""

import asyncio
import copy
import json
import logging
import pickle
import socket
import threading
import traceback

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr

from tests.search.server import QUADRATIC, completion
from tnlearn import LLMSymRegressor
from tnlearn.search import LLMError
from tnlearn.search.llm import providers
from tnlearn.search.llm.fitting import Fitter
from tnlearn.search.llm.providers import read_config

KEY = "sk-test-0123456789"
X = np.random.default_rng(0).uniform(-2, 2, (100, 3))
Y = (3 * X**2 + 2 * X).sum(1) + 0.1
CUBE = "return params[0]*x**3 + params[1]"


def searcher(server, iterations=1, samples=1, config=(), **options):
    config = {"model": "local/m", "base_url": server.url, "max_retries": 0, **dict(config)}
    return LLMSymRegressor(config, iterations, samples, **{"verbose": 0, "random_state": 0, **options})


def headers(request):
    return {name.lower(): value for name, value in request["headers"].items()}


def test_the_result_and_the_request(serve):
    server = serve(CUBE, QUADRATIC, "return params[0]*x + params[1]")
    found = searcher(
        server, 3, config={"model": "SiliconFlow/Qwen/Qwen3-8B", "extra_body": {"think": False}}
    ).fit(X, Y)
    assert found.get_neuron_formula() == found.neuron == "3@x**2 + 2@x + 0.1"
    assert found.best_equation_ == QUADRATIC and found.best_params_.tolist() == [3, 2, 0.1]
    request = server.requests[0]
    assert {name: request[name] for name in request.keys() - {"headers", "messages"}} == {
        "path": "/v1/chat/completions",
        "model": "Qwen/Qwen3-8B",
        **{"temperature": 0.6, "top_p": 0.3, "max_tokens": 1024, "think": False},
    }


def test_the_score_is_the_negative_mse(serve):
    found = searcher(serve(CUBE)).fit(X, Y)
    design = np.column_stack([(X**3).sum(1), np.ones(100)])
    assert found.best_score_ == pytest.approx(-np.linalg.lstsq(design, Y)[1][0] / 100, rel=1e-5)
    assert found.best_score_ == pytest.approx(-np.mean((found.predict(X) - Y) ** 2), rel=1e-12)


def test_the_prompt_carries_the_experience_and_no_rows(serve):
    server = serve(CUBE)
    found = searcher(server, 2, 4, background="a {spring}", extra_prompt="Prefer odd terms.").fit(X, Y)
    chats = [json.dumps(request["messages"], ensure_ascii=False) for request in server.requests]
    assert len(set(chats[:4])) == len(set(chats[4:])) == 4
    assert all(
        chat.index("a {spring}") < chat.index("def equation") < chat.index("Prefer odd") for chat in chats
    )
    assert all(CUBE in chat and f"{found.best_score_:.4g}" in chat for chat in chats[4:])
    assert not any(f"{value:.3f}"[:-1] in chats[0] for value in Y)


def test_samples_are_requested_together_even_inside_an_event_loop(serve):
    together = threading.Barrier(8, timeout=60)

    async def notebook():
        return searcher(serve(lambda _: together.wait() * "" + QUADRATIC), 1, 8).fit(X, Y)

    assert asyncio.run(notebook()).history_[0]["usable"] == 8
    assert "tnlearn-chat" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("model", "url", "variable"),
    [
        ("DeepSeek/deepseek-chat", "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
        ("siliconflow/Qwen/Qwen3-8B", "https://api.siliconflow.cn/v1", "SILICONFLOW_API_KEY"),
        ("blt/gpt-4", "https://api.bltcy.ai/v1", "BLT_API_KEY"),
        ("cstcloud/gpt-oss-120b", "https://uni-api.cstcloud.cn/v1", "CSTCLOUD_API_KEY"),
        ("openai/gpt-4o", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    ],
)
def test_each_provider_has_its_address_and_its_own_key(monkeypatch, model, url, variable):
    if variable != "OPENAI_API_KEY":
        monkeypatch.setenv("OPENAI_API_KEY", "another's")
    with pytest.raises(LLMError, match=variable):
        read_config({"model": model})
    monkeypatch.setenv(variable, f" {KEY}\n")
    endpoint = read_config({"model": model})
    assert (endpoint.url, endpoint.key, endpoint.request["model"]) == (url, KEY, model.partition("/")[2])
    assert ("max_completion_tokens" in endpoint.request) == model.startswith("openai")
    assert read_config({"model": model, "base_url": url.replace("https", "http")}).key == ""


def test_ollama_and_dicts_of_keys():
    keys = {"DeepSeek": "a", "blt/gpt-4": "b", "blt": "c"}
    models = ("deepseek/chat", "blt/gpt-4", "blt/other", "ollama/llama3.1:8b")
    assert [read_config({"model": model, "api_key": keys}).key for model in models] == ["a", "b", "c", ""]
    assert read_config({"model": models[-1]}).url == "http://localhost:11434/v1"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "must be a dict"),
        ({"model": "gpt-4"}, "provider/model"),
        ({"model": "deepsek/chat"}, "deepseek, siliconflow"),
        ({"model": "ollama/m", "apikey": KEY}, "no setting 'apikey'"),
        ({"model": "ollama/m", "api_key": f"{KEY}\n{KEY}"}, "line break"),
        ({"model": "ollama/m", "api_key": [KEY]}, "must be a string"),
        ({"model": "m", "base_url": "localhost:8000"}, "must look like"),
        ({"model": "m", "base_url": f"http://me:{KEY}@localhost/v1"}, "no password"),
        ({"model": "ollama/m", "top_p": 3}, "top_p"),
    ],
)
def test_bad_configurations(config, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        read_config(config)
    found = LLMSymRegressor(config)
    assert KEY not in f"{caught.value} {found!r} {pickle.dumps(found)}"


@pytest.mark.parametrize("model", ["openai/m", "deepseek/m", "m"])
@pytest.mark.parametrize("key", [None, KEY])
def test_nothing_from_the_environment_goes_to_another_address(serve, monkeypatch, model, key):
    server, other = serve(QUADRATIC), serve(QUADRATIC)
    for name in (
        "OPENAI_API_KEY",
        "OPENAI_ADMIN_KEY",
        "OPENAI_ORG_ID",
        "OPENAI_PROJECT_ID",
        "DEEPSEEK_API_KEY",
    ):
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ambient\nAuthorization: Bearer ambient")
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    searcher(server, config={"model": model, "api_key": key}).fit(X, Y)
    assert "ambient" not in json.dumps(server.requests) and not other.requests
    assert headers(server.requests[0]).get("authorization") == (key and f"Bearer {key}")


@pytest.mark.parametrize("provider", ["deepseek", "openai"])
def test_a_providers_own_address_gets_its_key(serve, monkeypatch, provider):
    server = serve(QUADRATIC)
    monkeypatch.setitem(providers.PROVIDERS, provider, server.url)
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org")
    searcher(server, config={"model": f"{provider}/m", "base_url": None}).fit(X, Y)
    assert headers(server.requests[0])["authorization"] == f"Bearer {KEY}"
    assert ("openai-organization" in headers(server.requests[0])) == (provider == "openai")


def test_a_redirect_is_not_followed(serve):
    other = serve(QUADRATIC)
    with pytest.raises(LLMError, match="HTTP 307"):
        searcher(serve((307, {}, {"location": other.url})), config={"api_key": KEY}).fit(X, Y)
    assert not other.requests


def test_the_key_is_in_no_repr_log_pickle_or_file(serve, tmp_path, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    server = serve((500, {"error": f"bad {KEY}"}), f"with {KEY}\n{QUADRATIC}", f"return {KEY}")
    found = searcher(server, 3, config={"api_key": KEY}, verbose=2, save=True, exp_dir=tmp_path).fit(X, Y)
    pipeline = make_pipeline(found)
    shown = [
        found,
        pipeline,
        estimator_html_repr(pipeline),
        found.get_params(),
        vars(found),
        pickle.dumps(pipeline),
    ]
    shown += [caplog.text, capsys.readouterr(), *(path.read_text() for path in tmp_path.iterdir())]
    assert "HTTP 500" in str(shown) and KEY not in str(shown)
    assert pickle.loads(pickle.dumps(found)).neuron == found.neuron
    assert clone(found).llm_config["api_key"] == copy.deepcopy(found).llm_config["api_key"] == KEY


@pytest.mark.parametrize(
    ("status", "message", "cause"),
    [
        (401, f"Incorrect API key {KEY}", "refused the key"),
        (402, "Payment required", "no balance"),
        (403, "Sorry, your account balance is insufficient", "no balance"),
        (403, "insufficient_quota", "no balance"),
        (429, "账户余额不足", "no balance"),
        (404, "not here", "does not know the model 'm'"),
        (400, "Model does not exist. Please check it carefully.", "does not know the model 'm'"),
        (400, "Unsupported value: 'temperature'", "every request failed.*temperature"),
    ],
)
def test_hopeless_errors_are_immediate(serve, status, message, cause):
    server = serve((status, {"error": {"message": message}}))
    with pytest.raises(LLMError, match=cause) as caught:
        searcher(server, 20, 2, {"api_key": KEY}).fit(X, Y)
    assert len(server.requests) <= 2
    assert KEY not in "".join(traceback.format_exception(caught.value)) and caught.value.__context__ is None


def test_a_server_that_is_not_there(serve):
    with socket.socket() as reserved:  # bound, and never listening
        reserved.bind(("127.0.0.1", 0))
        config = {"base_url": f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"}
        with pytest.raises(LLMError, match="every request failed: cannot reach"):
            searcher(serve(""), 20, config=config).fit(X, Y)


def test_passing_failures_cost_only_their_samples(serve):
    failures = [
        (429, {"error": "slow down"}),
        (503, b"<html>"),
        (400, {"error": "the prompt was filtered"}),
        (200, b"not JSON"),
        (200, "text"),
        (200, {"choices": None}),
        (200, completion(None)),
        (200, completion("<think>Let me see", "length")),
        lambda handler: None,
        (500, b"zz", {"content-type": "text/plain; charset=hex"}),
        (200, b"[" * 100_000),
        "No idea.",
    ]
    found = searcher(
        serve(failures[0], CUBE, *failures[1:], (200, b"\n\n" + json.dumps(completion(QUADRATIC)).encode())),
        14,
    )
    assert found.fit(X, Y).best_equation_ == QUADRATIC
    assert [step["usable"] for step in found.history_] == [0, 1, *[0] * 11, 1]
    assert "raise max_tokens" in found.history_[8]["failures"][0]


def test_a_rate_limit_is_retried(serve):
    assert (
        searcher(serve((429, {}), QUADRATIC), config={"max_retries": 1}).fit(X, Y).best_equation_ == QUADRATIC
    )


def test_keep_alive_lines_do_not_outlast_the_timeout(serve):
    def drip(handler):
        handler.send_response(200)
        handler.end_headers()
        while not handler.server.closing.wait(0.05):
            handler.wfile.write(b"\n")

    with pytest.raises(LLMError, match=r"no reply was usable: no reply within the timeout of 0.3 s \(2x\)"):
        searcher(serve(drip), 2, config={"timeout": 0.3}).fit(X, Y)


def test_the_best_result_survives_an_empty_account(serve):
    found = searcher(serve(QUADRATIC, (402, {})), 5)
    with pytest.raises(LLMError, match="no balance"):
        found.fit(X, Y)
    assert found.neuron == "3@x**2 + 2@x + 0.1"


def test_no_usable_reply_raises(serve):
    found = searcher(serve("return sine(x)"), 2, 2)
    with pytest.raises(LLMError, match=r"no reply was usable: unknown function 'sine'.*\(4x\)"):
        found.fit(X, Y)
    assert not hasattr(found, "neuron")


def test_save_keeps_every_run(serve, tmp_path):
    server, folder = serve(CUBE, "no", QUADRATIC), tmp_path / "a" / "b"
    searcher(server, 1, exp_dir=folder).fit(X, Y)
    assert not folder.exists()
    for iterations in (2, 1):
        searcher(server, iterations, exp_dir=folder, save=True).fit(X, Y)
    assert [json.loads(line)["reply"] for line in (folder / "run-1.jsonl").read_text().splitlines()] == [
        "no",
        QUADRATIC,
    ]
    assert json.loads((folder / "run-2-best.json").read_text())["neuron"] == "3@x**2 + 2@x + 0.1"


def test_ctrl_c_keeps_what_was_fitted(serve, tmp_path, monkeypatch):
    fits = [Fitter.fit]

    def fit(*args):
        if not fits:
            raise KeyboardInterrupt
        return fits.pop()(*args)

    monkeypatch.setattr(Fitter, "fit", fit)
    found = searcher(serve(QUADRATIC, CUBE), 3, 1, exp_dir=tmp_path, save=True)
    with pytest.raises(KeyboardInterrupt):
        found.fit(X, Y)
    assert [step["usable"] for step in found.history_] == [1, 0]
    assert CUBE in (tmp_path / "run-1.jsonl").read_text()
    assert json.loads((tmp_path / "run-1-best.json").read_text())["neuron"] == found.neuron
    assert len(found.plot().axes[0].lines[0].get_ydata()) == 2


def test_the_best_result_survives_a_file_that_cannot_be_written(serve, tmp_path):
    (tmp_path / "run-1-best.json").mkdir()
    found = searcher(serve(QUADRATIC), 2, exp_dir=tmp_path, save=True)
    with pytest.raises(OSError, match="run-1-best"):
        found.fit(X, Y)
    assert found.neuron == "3@x**2 + 2@x + 0.1"
