"""Keeping providers' keys from the processes of a replay, so that a call which aes cannot see fails."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from aes import providers
from aes.providers.api import Service
from aes.recording.lookup import Rules
from aes.redaction.secrets import PLACEHOLDER_KEY, looks_secret


def placeholders_for(environment: Mapping[str, str], rules: Rules) -> dict[str, str]:
    """New values for the variables that hold a provider's key, under any name, unless its host is allowed."""
    names = _withheld_names(environment, rules)
    keys = {source[name].strip() for source in (environment, os.environ) for name in names if name in source}
    hidden = {name: PLACEHOLDER_KEY for name in names if environment.get(name)}
    for key in filter(looks_secret, keys):
        for name, value in environment.items():
            if key in value and name not in names:
                hidden[name] = hidden.get(name, value).replace(key, PLACEHOLDER_KEY)
    return hidden


@contextlib.contextmanager
def keys_withheld(rules: Rules) -> Iterator[None]:
    """Inside this, aes's own environment holds placeholders for those keys."""
    rules.secrets.read_environment()  # An agent may find the same key in a file, and it must still be hidden.
    placeholders = placeholders_for(os.environ, rules)
    real = {name: os.environ[name] for name in placeholders}
    os.environ.update(placeholders)
    try:
        yield
    finally:
        os.environ.update(real)


def _withheld_names(environment: Mapping[str, str], rules: Rules) -> set[str]:
    names = set(providers.KEY_VARIABLES)
    needed: set[str] = set()
    for service in providers.SERVICES:
        if rules.settings.allow_hosts and _is_allowed(service, environment, rules):
            needed.update(service.keys)
    for model in rules.settings.models.values():
        if model.api_key_env:
            names.add(model.api_key_env)
            if _allows_url(model.base_url or "", rules):
                needed.add(model.api_key_env)
    return names - needed


def _is_allowed(service: Service, environment: Mapping[str, str], rules: Rules) -> bool:
    """Whether `allow_hosts` names a host that takes the service's keys."""
    addresses = [environment.get(name, "") for name in (*service.base_url_variables, *service.addresses)]
    if any(_allows_url(address, rules) for address in (service.base_url, *addresses)):
        return True
    hosts = "|".join(filter(None, (service.hosts, service.other_hosts)))
    # A pattern in the setting is tried with a word in place of each star.
    samples = [entry.partition(":")[0].lower().replace("*", "api") for entry in rules.settings.allow_hosts]
    return bool(hosts) and any(re.fullmatch(hosts, sample) for sample in samples)


def _allows_url(address: str, rules: Rules) -> bool:
    try:
        url = urlsplit(address)
        port = url.port or (443 if url.scheme == "https" else 80)
    except ValueError:
        return False
    return bool(url.hostname) and rules.allows(url.hostname or "", port)
