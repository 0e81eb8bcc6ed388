"""urllib3 1 and 2, and so requests and botocore, at a single attempt. Retries and redirects stay above it."""

import functools
import time
from typing import Any

from aes.capture.clients import wire
from aes.capture.current import current
from aes.capture.hooks import seam
from aes.capture.http import LOST, HttpCall, going_out, start
from aes.core.exchange import TIMED_OUT


def patch(urllib3: Any) -> None:
    real = seam(urllib3.HTTPConnectionPool, "_make_request")
    open_tunnel = seam(urllib3.HTTPSConnectionPool, "_prepare_proxy")
    is_old = urllib3.__version__.startswith("1.")  # There the method returns `http.client`'s own response.

    @functools.wraps(open_tunnel)
    def prepare_proxy(pool: Any, conn: Any) -> None:
        if current() is None:
            open_tunnel(pool, conn)
        else:  # It connects, which must wait until the call is known to be live.
            conn.aes_needs_tunnel = True

    @functools.wraps(real)
    def make_request(pool: Any, conn: Any, method: str, url: str, **options: Any) -> Any:
        if (track := current()) is None:
            return real(pool, conn, method, url, **options)
        needs_tunnel = vars(conn).pop("aes_needs_tunnel", False)
        content = wire.whole_body(options.get("body"))
        if not isinstance(options.get("body"), bytes | str | None):
            options["body"] = content
        call = start(track, method, _address(pool, url), wire.as_text((options.get("headers") or {}).items()), content)
        preload = not is_old and options.get("preload_content", True)
        if call and call.reply:
            response = wire.played(call, method, _lost(urllib3, call, pool, conn, url))
            return response if is_old else _wrapped(urllib3, response, pool, method, url, options)
        if call and call.delay:
            time.sleep(call.delay)
        if call and (change := call.take_change()):
            url = change.target_like(url)
            options |= {"body": change.content, "headers": change.headers, "chunked": False}
        with going_out(call):
            if needs_tunnel:
                open_tunnel(pool, conn)
            live = real(pool, conn, method, url, **options if is_old else options | {"preload_content": False})
            if call:
                wire.tee(call, live if is_old else live._original_response)
        if preload:
            live.read(cache_content=True)
        return live

    urllib3.HTTPConnectionPool._make_request = make_request
    urllib3.HTTPSConnectionPool._prepare_proxy = prepare_proxy


def _address(pool: Any, target: str) -> str:
    if not target.startswith("/"):  # A request to a proxy names the whole URL.
        return target
    host = f"[{pool.host}]" if ":" in pool.host else pool.host
    usual = pool.port in (None, 443 if pool.scheme == "https" else 80)
    return f"{pool.scheme}://{host}{'' if usual else f':{pool.port}'}{target}"


def _lost(urllib3: Any, call: HttpCall, pool: Any, conn: Any, url: str) -> Exception:
    """An error of the kind that was recorded, since a retry policy counts each kind apart."""
    assert call.reply
    name = call.reply.error.replace("NameResolution", "NewConnection")
    if name == TIMED_OUT and not call.reply.status:  # During a body, urllib3 translates it by itself.
        name = "ReadTimeoutError"
    arguments = {
        "ReadTimeoutError": (pool, url),
        "ConnectTimeoutError": (conn,),
        "NewConnectionError": (conn,),
        "SSLError": (),
    }
    return getattr(urllib3.exceptions, name)(*arguments[name], LOST) if name in arguments else wire.lost(name)


def _wrapped(urllib3: Any, response: Any, pool: Any, method: str, url: str, options: dict[str, Any]) -> Any:
    passed_on = ("retries", "preload_content", "decode_content", "enforce_content_length")
    return urllib3.HTTPResponse(
        body=response,
        original_response=response,
        headers=response.getheaders(),
        status=response.status,
        version=response.version,
        reason=response.reason,
        request_method=method,
        request_url=url,
        pool=pool,
        connection=options.get("response_conn"),
        **{name: options[name] for name in passed_on if name in options},
    )
