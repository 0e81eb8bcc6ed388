"""The variables that send a program's traffic through the proxy, and where the proxy then sends it."""

import json
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from aes import providers
from aes.capture.guard import placeholders_for
from aes.capture.proxy.certificates import BUNDLE_VARIABLES
from aes.capture.proxy.route import Route
from aes.providers.api import Service

NODE_HOOK = str(Path(__file__).with_name("node.cjs"))
_SERVED = [service for service in providers.SERVICES if service.proxy_path]
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "AES_PROXY")
_WAYS_AROUND = ("NO_PROXY", "ALL_PROXY", "no_proxy", "all_proxy")
_DEFAULTS = {
    # Its metrics, update checks and feature flags differ in every run, so no recording of them would replay.
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}


def variables_for(route: Route, address: str, bundle: str) -> dict[str, str]:
    """What to add to the route's environment. `address` is the proxy's host and port."""
    given = route.environment
    variables = {name: given.get(name, value) for name, value in _DEFAULTS.items()}
    for service in _SERVED:
        variables |= dict.fromkeys(service.base_url_variables, f"http://{address}/{route.token}/{service.proxy_path}")
        variables |= {name: given[name] for name in service.keys if name in given}  # A container inherits none.
    variables |= dict.fromkeys(_PROXIES, f"http://aes:{route.token}@{address}")
    variables |= dict.fromkeys(_WAYS_AROUND, "")
    variables |= dict.fromkeys(BUNDLE_VARIABLES, bundle)
    variables["NODE_OPTIONS"] = node_options(given, NODE_HOOK)
    tape = route.track.tape
    if tape.replays(route.track.channel):  # A call that goes around the proxy must fail.
        variables |= placeholders_for(given, tape.rules)
    return variables


def node_options(given: Mapping[str, str], hook: str) -> str:
    """The options that Node had, and the one that loads the hook from this path."""
    return f"--require {json.dumps(hook, ensure_ascii=False)} {given.get('NODE_OPTIONS', '')}".strip()


def provider_url(path: str, environment: Mapping[str, str]) -> str | None:
    """Where a request to one of the base URLs goes. `path` is what follows the token, query included."""
    if ".." in unquote(path.partition("?")[0]).split("/"):
        return None
    for service in _SERVED:
        if path == service.proxy_path or path.startswith(f"{service.proxy_path}/"):
            base = next(filter(None, map(environment.get, service.base_url_variables)), service.base_url)
            return _joined(service, base.rstrip("/"), path.removeprefix(service.proxy_path))
    return None


def _joined(service: Service, base: str, rest: str) -> str:
    """Some SDKs expect a base URL to end with the API's version, and others add that themselves."""
    if base.endswith("/v1") and rest.startswith("/v1/") and service.versioned_paths:
        return base + rest.removeprefix("/v1")
    if not urlsplit(base).path and rest.startswith(service.versioned_paths):
        return f"{base}/v1{rest}"
    return base + rest
