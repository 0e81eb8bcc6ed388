"""The variables that providers' SDKs need in order to start, so that replay works where nothing is set up.

Replay gives what the recording had, and no more: an agent may choose its provider by which key is set, or
build a client that it never calls.
"""

import os
import re
from collections.abc import Container, Iterable, Sequence

from aes.core.exchange import Kind, Reply, Request
from aes.core.text import Variables
from aes.providers.api import as_object, json_reply
from aes.providers.calls import KEY_VARIABLES, SERVICES

PLACEHOLDER_KEY = "aes-replay-needs-no-key"
"""Stands in for a credential during replay, since clients refuse to start without one."""

_FIRST_RELEASE_KEYS = (
    "OPENAI_API_KEY",
    "ANTHROPIC_API_KEY",
    "AZURE_OPENAI_API_KEY",
    "GEMINI_API_KEY",
    "GROQ_API_KEY",
    "MISTRAL_API_KEY",
    "OPENROUTER_API_KEY",
)
"""The first release gave each of these a placeholder, so a recording that does not say what it needs gets them all."""
_SIGN_IN_URLS = re.compile("|".join(service.sign_in_urls for service in SERVICES if service.sign_in_urls))
_MACHINES_GRANTS = ("urn:ietf:params:oauth:grant-type:jwt-bearer", "urn:ietf:params:oauth:grant-type:token-exchange")
"""With these, a machine exchanges a proof of its identity for a token."""
_YEAR_2100 = 4_102_444_800


def needs_of(requests: Sequence[Request], environ: Variables, modules: Container[str]) -> dict[str, str]:
    """What a replay of these requests must find, given the variables and the imported modules that they had.

    An empty value means that any placeholder will do. No value is a credential, and a private address is kept only
    where a request's URL shows it anyway.
    """
    urls = dict.fromkeys(request.url for request in requests if request.kind is Kind.HTTP)
    needs = {name: "" for service in SERVICES if service.sdk_module in modules for name in service.sdk_needs}
    for url in urls:
        for service in SERVICES:
            if found := re.search(service.variables_in_url, url):
                needs |= found.groupdict()
            if service.keyless and re.search(service.keyless, url) and not any(map(environ.get, service.keys)):
                needs[service.keys[1]] = ""
    needs |= {name: "" for name in KEY_VARIABLES if environ.get(name)}
    for service in SERVICES:
        needs |= {name: environ[name] for name in service.settings if environ.get(name)}
        for name in filter(environ.get, service.addresses):
            is_shown = any(environ[name].rstrip("/") in url for url in urls)
            needs[name] = environ[name] if is_shown else ""
    return dict(sorted(needs.items()))


def replay_variables(all_needs: Iterable[Variables | None]) -> dict[str, str]:
    """The variables that meet the needs of recordings, and that keep the same SDKs away from metadata servers.

    None stands for a recording that does not say. A name that no provider reads is left out, whatever a recording says.
    """
    needs: dict[str, str] = {}
    for each in all_needs:
        wanted = dict.fromkeys(_FIRST_RELEASE_KEYS, "") if each is None else each
        for name, value in wanted.items():
            needs[name] = needs.get(name) or value  # The first value that is not empty stays.
    variables: dict[str, str] = {}
    for service in SERVICES:
        keys = {name: PLACEHOLDER_KEY for name in service.keys if name in needs}
        placeholders = {**service.settings, **service.addresses}
        others = {name: needs[name] or placeholder for name, placeholder in placeholders.items() if name in needs}
        if keys or others:
            variables |= keys | others | dict(service.offline)
    return variables


def fill_in(variables: Variables) -> list[str]:
    """Set each of the variables that is missing from the environment, and return the names of those."""
    missing = {name: value for name, value in variables.items() if not os.environ.get(name)}
    os.environ.update(missing)
    return list(missing)


def is_sign_in(request: Request) -> bool:
    """Whether an SDK is fetching a cloud's token. It keeps that token, so which trial asks is a matter of chance."""
    if request.kind is not Kind.HTTP:
        return False
    has_assertion = as_object(request.body).get("grant_type") in _MACHINES_GRANTS
    return has_assertion or bool(_SIGN_IN_URLS.match(request.url))


def sign_in_reply(request: Request, token: str) -> Reply | None:
    """A made-up answer to a sign-in at an OAuth token endpoint. None for any other request."""
    if not (is_sign_in(request) and request.url.partition("?")[0].endswith("/token")):
        return None
    granted = {"access_token": token, "token_type": "Bearer", "expires_in": 86_400, "expires_on": _YEAR_2100}
    return json_reply(200, granted)
