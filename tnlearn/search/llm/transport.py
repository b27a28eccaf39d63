"""What stands between the `openai` client and the network: it signs requests, paces them, and bounds replies."""

import asyncio
import logging
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import openai

from tnlearn.search.llm.providers import Endpoint

LONGEST = 4 << 20
"""The most bytes of a reply that are read."""

TOO_LONG, WAIT = "x-tnlearn-too-long", "x-tnlearn-wait"
"""Headers that are added to a reply: it was longer than that, or it asks for a wait that outlasts the timeout."""

_NEEDED_HEADERS = ("host", "accept", "connection", "content-length", "content-type", "user-agent")
_LOGGERS = ("openai", "httpx", "httpcore")


class Transport(openai.DefaultAsyncHttpxClient):
    """The client sees only what `send` returns: text in UTF-8 without the key, and none of the server's headers."""

    def __init__(self, endpoint: Endpoint) -> None:
        local = endpoint.host in ("localhost", "127.0.0.1", "::1")  # these need no proxy
        super().__init__(follow_redirects=False, trust_env=not local)
        self.endpoint = endpoint
        self.resume = 0.0  # the time before which the server wants no request
        # These log a reply's headers before `send` has seen them.
        names = [name for name in list(logging.root.manager.loggerDict) if name.startswith(_LOGGERS)]
        self.loggers = list(map(logging.getLogger, names))
        for logger in self.loggers:
            logger.addFilter(self._scrub_record)

    async def send(self, request: Any, **options: Any) -> Any:
        endpoint = self.endpoint
        while (pause := self.resume - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        response = await super().send(self._signed(request), **{**options, "stream": True})
        body, headers = bytearray(), {"content-type": "application/json; charset=utf-8"}
        try:
            async for chunk in response.aiter_bytes():
                if len(body) + len(chunk) > LONGEST:
                    body, headers[TOO_LONG] = bytearray(b"{}"), "true"
                    break
                body += chunk
        finally:
            await response.aclose()
        if response.is_error and (wait := _asked_wait(response.headers)):
            if wait < endpoint.timeout:
                self.resume = max(self.resume, time.monotonic() + wait)
                headers["retry-after-ms"] = "1"  # the waiting is done here, where it holds back every request
            else:
                headers |= {WAIT: f"{wait:.0f}", "x-should-retry": "false"}
        text = endpoint.scrub(body.decode("utf-8-sig", "replace"))
        return type(response)(response.status_code, headers=headers, content=text.encode(), request=request)

    async def aclose(self) -> None:
        await super().aclose()
        for logger in self.loggers:
            logger.removeFilter(self._scrub_record)

    def _signed(self, request: Any) -> Any:
        """A copy of `request` with the key. Headers from OPENAI_* variables are meant for OpenAI alone."""
        kept = [name for name in request.headers if self.endpoint.is_openai or name in _NEEDED_HEADERS]
        headers = {name: request.headers[name] for name in kept}
        headers["accept-encoding"] = "identity"  # a small compressed chunk can unpack to any size
        if self.endpoint.key:
            headers["authorization"] = f"Bearer {self.endpoint.key}"
        return self.build_request("POST", request.url, headers=headers, content=request.content, timeout=None)

    def _scrub_record(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if (scrubbed := self.endpoint.scrub(message)) != message:
            record.msg, record.args = scrubbed, ()
        return True


def _asked_wait(headers: Any) -> float:
    """The seconds that a refusal asks for, as a number or as a date; or 0."""
    waits, asked = [0.0], headers.get("retry-after", "")
    with suppress(ValueError):
        waits.append(float(headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError):
        waits.append(float(asked))
    with suppress(ValueError, OverflowError):
        waits.append(parsedate_to_datetime(asked).timestamp() - time.time())
    return max(waits)
