"""Concurrent chat requests through the `openai` client, and what each kind of failure means for a search."""

import asyncio
import re
import threading
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any, Self

import openai

from tnlearn.search.llm.providers import Endpoint, LLMError
from tnlearn.search.llm.replies import CUT_OFF, Reply
from tnlearn.search.llm.transport import LONGEST, TOO_LONG, WAIT, Transport

Messages = list[dict[str, str]]

_NO_BALANCE = re.compile(r"insufficient[ _]balance|balance is insufficient|余额", re.IGNORECASE)
_NO_QUOTA = re.compile(r"insufficient[ _]quota", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"model.{0,80}(not exist|not found|not_found)|(unknown|invalid|unsupported|no such)[ _]model",
    re.IGNORECASE,
)


class Chat:
    """Requests run on a thread of their own, so they also work where an event loop is running, as in Jupyter."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.client = openai.AsyncOpenAI(
            api_key="unused",  # the transport sets the header, so the client has no key to log or to fall back on
            base_url=endpoint.url,
            max_retries=endpoint.retries,
            http_client=Transport(endpoint),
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

    async def _ask(self, messages: Any) -> Reply:
        endpoint, create = self.endpoint, self.client.chat.completions.with_raw_response.create
        try:
            # A time-out of the client's would be for each read, which a server's keep-alive lines outlast.
            async with asyncio.timeout(endpoint.timeout):
                response = (await create(messages=messages, **endpoint.request)).http_response
        except TimeoutError:
            return Reply(failure=f"no reply within the timeout of {endpoint.timeout:g} s", answered=False)
        except openai.APIConnectionError as error:
            cause = endpoint.scrub(str(error.__cause__ or error))
            return Reply(failure=f"cannot reach {endpoint.url}: {cause}", lasting=True, answered=False)
        except openai.APIStatusError as error:
            response = error.response
        # This stands outside the handler, or an error would carry the request, and its key, as its context.
        return self._read(response) if response.is_success else self._refusal(response)

    def _read(self, response: Any) -> Reply:
        if TOO_LONG in response.headers:
            return Reply(failure=f"the reply is longer than {LONGEST >> 20} MB")
        try:
            choice = response.json()["choices"][0]
            text, cut_off = choice["message"].get("content") or "", choice.get("finish_reason") == "length"
            if isinstance(text, list):  # of parts, among which thoughts have another type
                text = "".join(part["text"] for part in text if part.get("type", "text") == "text")
            thinking = text.count("<think>") > text.count("</think>")
        except (ValueError, RecursionError):
            return Reply(failure="the reply is not JSON")
        except (LookupError, TypeError, AttributeError):
            return Reply(failure=f"the reply is not a chat completion: {_excerpt(response)}")
        if text.strip() and not (cut_off and thinking):
            return Reply(self.endpoint.scrub(text), cut_off=cut_off)
        return Reply(failure=CUT_OFF if cut_off else "the reply is empty", cut_off=cut_off)

    def _refusal(self, response: Any) -> Reply:
        endpoint, status, body = self.endpoint, response.status_code, _excerpt(response)
        said = f"HTTP {status}: {body}"
        # With 429, only OpenAI means money by a quota. Others, such as Alibaba, mean tokens in a minute.
        no_quota = _NO_QUOTA.search(body) and (status != 429 or endpoint.is_openai)
        if status == 402 or (status < 500 and (no_quota or _NO_BALANCE.search(body))):
            raise LLMError(f"the account at {endpoint.host} has no balance ({said})")
        if status in (401, 403):
            problem = "refused the key" if endpoint.key else "needs a key"
            if status == 403:
                problem += ", or the account has no balance"
            raise LLMError(f"{endpoint.host} {problem} ({said}). {endpoint.advice}.")
        if status == 404 or (status in (400, 422) and _NO_MODEL.search(body)):
            raise LLMError(f"{endpoint.url} does not know the model {endpoint.request['model']!r} ({said})")
        if WAIT in response.headers:
            raise LLMError(
                f"the search was cut short: {endpoint.host} asks for a wait of {response.headers[WAIT]} s "
                f"({said}). To wait that long, give llm_config a longer 'timeout' than {endpoint.timeout:g}."
            )
        return Reply(failure=said, lasting=status < 500 and status not in (408, 409, 429), answered=False)

    async def _close(self) -> None:
        waiting = asyncio.all_tasks() - {asyncio.current_task()}
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        await self.client.close()
        await self.loop.shutdown_asyncgens()


def _excerpt(response: Any) -> str:
    """The start of a body, on one line, with JSON's escapes of other alphabets written out."""
    text = re.sub(
        r"\\u([1-9a-c][0-9a-f]{3})", lambda code: chr(int(code[1], 16)), response.text[:3000], flags=re.I
    )
    return " ".join(text.split())[:300]
