"""The proxy's real calls. They go the way that the child's own environment says, through the user's proxy if any."""

import asyncio
import base64
import functools
import ssl
import urllib.request
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from aes.capture.http import httpx
from aes.capture.proxy.certificates import bundles_in


async def send(
    method: str, url: str, headers: Sequence[tuple[str, str]], content: bytes, environment: Mapping[str, str]
) -> Any:
    """An httpx response whose body is still unread. It has no time limit: the child and the trial have theirs."""
    transport = _transport(_users_proxy(urlsplit(url), environment), bundles_in(environment))
    encoded = [(name, value.encode("latin-1")) for name, value in headers]
    return await transport.handle_async_request(httpx().Request(method, url, headers=encoded, content=content))


async def connect(
    url: SplitResult, environment: Mapping[str, str], *, tls: bool
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """A connection to the URL's host. Raises `OSError`."""
    if proxy := _users_proxy(url, environment):
        reader, writer = await _tunnel(urlsplit(proxy), url, environment)
    else:
        reader, writer = await asyncio.open_connection(url.hostname, port_of(url))
    if tls:
        await writer.start_tls(_trusting(bundles_in(environment)), server_hostname=url.hostname)
    return reader, writer


def port_of(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


async def _tunnel(
    proxy: SplitResult, url: SplitResult, environment: Mapping[str, str]
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    tls = _trusting(bundles_in(environment)) if proxy.scheme == "https" else None
    reader, writer = await asyncio.open_connection(proxy.hostname, port_of(proxy), ssl=tls)
    place = url.netloc if url.port else f"{url.netloc}:{port_of(url)}"
    lines = [f"CONNECT {place} HTTP/1.1", f"Host: {place}"]
    if proxy.username:
        credentials = unquote(f"{proxy.username}:{proxy.password or ''}")
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(credentials.encode()).decode()}")
    writer.write("\r\n".join([*lines, "", ""]).encode())
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.partition(b" ")[2].startswith(b"2"):
        writer.close()
        raise ConnectionRefusedError(f"the proxy at {proxy.hostname} refused a tunnel to {place}")
    return reader, writer


def _users_proxy(url: SplitResult, environment: Mapping[str, str]) -> str | None:
    def setting(name: str) -> str:
        return environment.get(f"{name}_proxy") or environment.get(f"{name.upper()}_PROXY", "")

    proxy = setting(url.scheme) or setting("all")
    is_exempt = urllib.request.proxy_bypass_environment(url.netloc, {"no": setting("no")})  # type: ignore[attr-defined]
    if not proxy or is_exempt:
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@functools.cache
def _transport(proxy: str | None, bundles: tuple[str, ...]) -> Any:
    """It keeps no connection: one that the server had closed would fail a call that the child did not risk."""
    limits = httpx().Limits(max_connections=None, max_keepalive_connections=0)
    return httpx().AsyncHTTPTransport(proxy=proxy, verify=_trusting(bundles), limits=limits)


@functools.cache
def _trusting(bundles: tuple[str, ...]) -> ssl.SSLContext:
    context: ssl.SSLContext = httpx().create_ssl_context()
    for bundle in bundles:
        context.load_verify_locations(bundle)
    return context
