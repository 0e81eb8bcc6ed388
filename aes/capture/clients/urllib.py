"""urllib, at the one method that opens http and https alike. Redirects and handlers stay above it."""

import copy
import functools
import time
from typing import Any

from aes.capture.clients import wire
from aes.capture.current import current
from aes.capture.hooks import seam
from aes.capture.http import LOST, ChangedRequest, going_out, start


def patch(urllib: Any) -> None:
    real = seam(urllib.AbstractHTTPHandler, "do_open")

    @functools.wraps(real)
    def do_open(handler: Any, http_class: Any, req: Any, **options: Any) -> Any:
        if (track := current()) is None:
            return real(handler, http_class, req, **options)
        method = req.get_method()
        content = wire.whole_body(req.data)
        if not isinstance(req.data, bytes | str | None):
            req.data = content
        call = start(track, method, req.full_url, wire.as_text(req.header_items()), content)
        if call and call.reply:
            error = urllib.URLError(LOST) if call.reply.error == "URLError" else wire.lost(call.reply.error)
            response: Any = wire.played(call, method, error)
            response.url = req.full_url
            response.msg = response.reason
            return response
        if call and call.delay:
            time.sleep(call.delay)
        if call and (change := call.take_change()):
            req = _changed(req, change)
        with going_out(call):
            response = real(handler, http_class, req, **options)
            if call:
                wire.tee(call, response)
        return response

    urllib.AbstractHTTPHandler.do_open = do_open


def _changed(original: Any, change: ChangedRequest) -> Any:
    """A copy, as the caller may send its own again. Setting `full_url` would undo the choice of a proxy."""
    request = copy.copy(original)
    request.headers = dict(change.headers)
    request.unredirected_hdrs = {}
    request.data = change.content
    request.selector = change.target_like(original.selector)
    return request
