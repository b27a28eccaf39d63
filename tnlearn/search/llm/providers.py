"""Where an `llm_config` leads, and which key may go there."""

import copy
import html
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

from tnlearn.inputs.parameters import count, number

PROVIDERS = {
    "deepseek": "https://api.deepseek.com",
    "siliconflow": "https://api.siliconflow.cn/v1",
    "ollama": "http://localhost:11434/v1",
    "blt": "https://api.bltcy.ai/v1",
    "cstcloud": "https://uni-api.cstcloud.cn/v1",
    "openai": "https://api.openai.com/v1",
}
"""Each provider's base URL. Its key is in the variable <PROVIDER>_API_KEY; Ollama needs none."""

_SAMPLING: dict[str, tuple[float, Callable[[str, Any], float]]] = {
    "temperature": (0.6, number),
    "top_p": (0.3, partial(number, most=1)),
    "max_tokens": (1024, count),
}
_PUBLIC = ("model", "base_url", *_SAMPLING, "timeout", "max_retries", "extra_body")
_EXAMPLE = "{'model': 'deepseek/deepseek-flash'}"
_SHORTEST_SECRET = 6  # a shorter key, such as "x", is a placeholder, and may be part of any formula
_TELLING = 10  # so many of a key's first characters are taken for the key


class LLMError(ValueError, RuntimeError):
    """A language model cannot be used, or gave nothing usable. The message never holds a key."""


class Config(dict[str, Any]):
    """An `llm_config` that neither shows nor pickles its key. Copies, and so `clone`, keep it."""

    def _is_public(self, name: str) -> bool:
        return name in _PUBLIC and not (name == "base_url" and re.search("[@?#]", str(self[name])))

    def _masked(self) -> dict[str, Any]:
        return {name: value if self._is_public(name) else "***" for name, value in self.items()}

    def __repr__(self) -> str:
        return repr(self._masked())

    def __reduce__(self) -> tuple[Any, ...]:
        # An address that is left out must not turn into the provider's own.
        return dict, ({name: value for name, value in self._masked().items() if name in _PUBLIC},)

    def __copy__(self) -> "Config":
        return Config(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Config":
        return Config(copy.deepcopy(dict(self), memo))


@dataclass(frozen=True)
class Endpoint:
    """A checked `llm_config`. `advice` says where its key comes from, and `request` goes with each prompt."""

    url: str
    key: str = field(repr=False)
    advice: str
    is_openai: bool
    request: dict[str, Any]
    timeout: float
    retries: int

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    def scrub(self, text: str) -> str:
        """`text` without the key, which some servers repeat: as it is, escaped, or cut short."""
        return self._echo.sub("***", text) if len(self.key) >= _SHORTEST_SECRET else text

    @cached_property
    def _echo(self) -> re.Pattern[str]:
        letters = list(map(_spellings, self.key))
        return re.compile("".join(letters[:_TELLING]) + "".join(f"{it}?" for it in letters[_TELLING:]))


def _spellings(letter: str) -> str:
    """A pattern for `letter` as JSON (also inside other JSON), a URL or HTML may write it."""
    code = ord(letter)
    escaped = rf"\\{{1,4}}u{code:04x}|%{code:02x}|&#x{code:x};|&#0?{code};"
    plain = letter if letter.isalnum() else rf"{re.escape(html.escape(letter))}|\\{{0,7}}{re.escape(letter)}"
    return f"(?:(?i:{escaped})|{plain})"


def read_config(config: Any) -> Endpoint:
    if not isinstance(config, Mapping) or not isinstance(config.get("model"), str):
        raise LLMError(f"llm_config must be a dict with a 'model', such as {_EXAMPLE}")
    if unknown := [name for name in config if name not in (*_PUBLIC, "api_key")]:
        raise LLMError(f"llm_config has no setting {unknown[0]!r}; choose from api_key, {', '.join(_PUBLIC)}")
    provider, slash, model = (part.strip() for part in config["model"].partition("/"))
    provider, model = (provider.lower(), model) if slash else ("", provider)
    url = str(config.get("base_url") or PROVIDERS.get(provider, "")).strip()
    if not url or not model:
        raise LLMError(
            f"the model must be 'provider/model' with one of {', '.join(PROVIDERS)}, or have a base_url"
        )
    origin = _origin(url)
    is_home = provider in PROVIDERS and origin == _origin(PROVIDERS[provider])

    key, advice = _given_key(config.get("api_key"), provider, model), "Give llm_config an 'api_key'"
    if is_home and provider != "ollama":
        variable = f"{provider.upper()}_API_KEY"
        key, advice = key or os.environ.get(variable, "").strip(), f"{advice}, or set {variable}"
        if not key:
            raise LLMError(f"there is no key for {provider}. {advice}. A pickled searcher keeps no key.")
    elif not is_home:
        advice += "; a key from the environment is never sent to another base_url"
    if not re.fullmatch(r"[!-~]*", key):
        raise LLMError("the key holds a space, a line break or a character that is not ASCII")

    is_openai = is_home and provider == "openai"
    timeout = number("timeout", config.get("timeout", 300), positive=True)
    retries = count("max_retries", config.get("max_retries", 2), least=0)
    request = _request(config, model, is_openai)
    # DeepSeek's models think unless they are told not to, and their thoughts alone would use up `max_tokens`.
    asked = {"thinking", "reasoning_effort"} & set(request["extra_body"]) or "reasoner" in model
    if origin == _origin(PROVIDERS["deepseek"]) and not asked:
        request["extra_body"]["thinking"] = {"type": "disabled"}
    url = url.rstrip("/").removesuffix("/chat/completions")
    return Endpoint(url, key, advice, is_openai, request, timeout, retries)


def _origin(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and not re.search(r"[@?#\s]", url):
            return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        pass
    raise LLMError(
        "base_url must look like 'https://host/v1', with no password or query; a key goes in api_key"
    )


def _given_key(given: Any, provider: str, model: str) -> str:
    """A dict of keys is searched for "provider/model", then for the model, then for the provider."""
    if isinstance(given, Mapping):
        keys = {str(name).strip().lower(): key for name, key in given.items()}
        found = (keys.get(name.lower()) for name in (f"{provider}/{model}", model, provider))
        given = next(filter(None, found), "")
    if not isinstance(given, str | None):
        raise LLMError("api_key must be a string, or a dict of strings by provider or model")
    return (given or "").strip()


def _request(config: Mapping[str, Any], model: str, is_openai: bool) -> dict[str, Any]:
    if not isinstance(config.get("extra_body"), Mapping | None):
        raise LLMError("extra_body must be a dict")
    request: dict[str, Any] = {"model": model, "extra_body": dict(config.get("extra_body") or {})}
    for name, (default, read) in _SAMPLING.items():
        if (value := config.get(name, default)) is not None:
            sent_as = "max_completion_tokens" if is_openai and name == "max_tokens" else name
            request[sent_as] = read(name, value)
    return request
