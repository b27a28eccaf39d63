"""Concurrent chat requests through the `openai` client, and what each kind of failure means for a search."""

import asyncio
import re
import threading
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any, NamedTuple, Self

import openai

from tnlearn.search.providers import Endpoint, LLMError

Messages = list[dict[str, str]]

_NEEDED_HEADERS = (
    "host",
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "user-agent",
)
_NO_BALANCE = re.compile(r"insufficient[ _](quota|balance)|balance is insufficient|余额", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"model.{0,80}(not exist|not found|not_found)|(unknown|invalid|unsupported|no such)[ _]model",
    re.IGNORECASE,
)


class Reply(NamedTuple):
    """The model's text, or why there is none. A `lasting` failure is unlikely to pass by itself."""

    text: str = ""
    failure: str = ""
    lasting: bool = False


class Chat:
    """Requests run on a thread of their own, so they also work where an event loop is running, as in Jupyter."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.client = openai.AsyncOpenAI(
            api_key="unused",  # `_sign` sets the header, so the client has no key to log or to fall back on
            base_url=endpoint.url,
            timeout=endpoint.timeout,
            max_retries=endpoint.retries,
            http_client=openai.DefaultAsyncHttpxClient(
                event_hooks={"request": [self._sign]},
                follow_redirects=False,
                trust_env=endpoint.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy for this machine
            ),
        )
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, name="tnlearn-chat", daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    def ask(self, prompts: list[Messages]) -> tuple[list[Reply], BaseException | None]:
        """A reply to each prompt, in order. After an error that ends the search, those that had come by then."""
        futures = [asyncio.run_coroutine_threadsafe(self._ask(prompt), self.loop) for prompt in prompts]
        done = wait(futures, return_when=FIRST_EXCEPTION).done
        errors = {future: future.exception() for future in futures if future in done}
        replies = [future.result() for future, error in errors.items() if error is None]
        return replies, next(filter(None, errors.values()), None)

    async def _sign(self, request: Any) -> None:
        # The client adds headers from OPENAI_* variables, which are meant for OpenAI alone.
        if not self.endpoint.is_openai:
            for name in set(request.headers) - set(_NEEDED_HEADERS):
                del request.headers[name]
        if self.endpoint.key:
            request.headers["authorization"] = f"Bearer {self.endpoint.key}"

    async def _ask(self, messages: Any) -> Reply:
        endpoint = self.endpoint
        try:
            # The client's own time-out is for each read, which a server's keep-alive lines outlast.
            async with asyncio.timeout(endpoint.timeout):
                completion = await self.client.chat.completions.create(messages=messages, **endpoint.request)
        except (TimeoutError, openai.APITimeoutError):
            return Reply(failure=f"no reply within the timeout of {endpoint.timeout:g} s")
        except openai.APIConnectionError as error:
            cause = endpoint.scrub(str(error.__cause__ or error))
            return Reply(failure=f"cannot reach {endpoint.url}: {cause}", lasting=True)
        except openai.APIStatusError as error:
            status, body = error.status_code, str(error.body or error.response.text)
        except (ValueError, RecursionError):
            return Reply(failure="the reply is not JSON")
        else:
            return self._read(completion)
        # This stands outside the handler, or the error would carry the request, and its key, as its context.
        return self._refusal(status, " ".join(endpoint.scrub(body).split())[:300])

    def _read(self, completion: Any) -> Reply:
        try:
            choice = completion.choices[0]
            text, cut_short = choice.message.content, choice.finish_reason == "length"
        except (LookupError, TypeError, AttributeError):  # the client does not check what a server sends
            said = self.endpoint.scrub(str(getattr(completion, "error", "")))[:300]
            return Reply(failure=f"the reply is not a chat completion {said}".strip())
        if (
            isinstance(text, str)
            and text.strip()
            and not (cut_short and text.count("<think>") > text.count("</think>"))
        ):
            return Reply(self.endpoint.scrub(text))
        advice = "; raise max_tokens, or turn thinking off through extra_body" * cut_short
        return Reply(failure=f"the reply is empty{advice}")

    def _refusal(self, status: int, body: str) -> Reply:
        endpoint, said = self.endpoint, f"HTTP {status}: {body}"
        if status == 402 or (status < 500 and _NO_BALANCE.search(body)):
            raise LLMError(f"the account at {endpoint.host} has no balance ({said})")
        if status in (401, 403):
            problem = "refused the key" if endpoint.key else "needs a key"
            problem += ", or the account has no balance" * (status == 403)
            raise LLMError(f"{endpoint.host} {problem} ({said}). {endpoint.advice}.")
        if status == 404 or (status in (400, 422) and _NO_MODEL.search(body)):
            raise LLMError(f"{endpoint.url} does not know the model {endpoint.request['model']!r} ({said})")
        return Reply(failure=said, lasting=status < 500 and status not in (408, 409, 429))

    async def _close(self) -> None:
        waiting = asyncio.all_tasks() - {asyncio.current_task()}
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        await self.client.close()
        await self.loop.shutdown_asyncgens()
