"""What agents behind a URL share: a client, and their failures in words."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from aes.capture.http import httpx
from aes.capture.soundness import retry_after
from aes.core.errors import AesError, ProviderError
from aes.core.text import clip

_PASSING = (429, 502, 503, 504)


def new_client(headers: Mapping[str, str]) -> Any:
    """It follows no redirect, which would carry the headers elsewhere. The trial's timeout is its only one."""
    return httpx().AsyncClient(headers=dict(headers), timeout=None)


def host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def refusal(url: str, response: Any, text: str) -> AesError:
    """A gateway's trouble is worth another trial. Any other status, 500 included, is the agent's own failure."""
    status = response.status_code
    said = clip(" ".join(text.split()))
    hint = " Check the credentials in the agent file." if status in (401, 403) else ""
    if "location" in response.headers:
        hint = f" It points to {response.headers['location']}. Put the final address in `url`."
    message = f"{host(url)} answered {status}{f': {said}' if said else '.'}{hint}"
    return ProviderError(message, retry_after(dict(response.headers))) if status in _PASSING else AesError(message)


def unreachable(url: str, error: BaseException) -> AesError:
    cause = str(error) or type(error).__name__
    return AesError(f"the connection to {host(url)} failed ({cause}). Check that the agent is running there.")
