"""The throwaway certificate authority with which the proxy reads a child's HTTPS.

Its key is made in memory and never written down. Only the children of this process are told to trust it.
"""

import atexit
import functools
import os
import shutil
import ssl
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "PIP_CERT",
    "DENO_CERT",
)
"""Each names a file of the authorities that some kind of program trusts."""


def bundles_in(environment: Mapping[str, str]) -> tuple[str, ...]:
    """The files of authorities that a process with this environment would trust."""
    paths = {os.path.abspath(environment[name]) for name in BUNDLE_VARIABLES if environment.get(name)}
    return tuple(sorted(filter(os.path.isfile, paths)))


class Authority:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bundles: dict[tuple[str, ...], str] = {}
        self._contexts: dict[str, ssl.SSLContext] = {}

    def bundle(self, environment: Mapping[str, str]) -> str:
        """The path of a file that holds this authority and the usual ones, which allowed hosts still need."""
        import certifi

        theirs = bundles_in(environment)
        with self._lock:
            if theirs not in self._bundles:
                sources = {ssl.get_default_verify_paths().cafile or certifi.where(), *theirs}
                texts = [self._issuer.cert_pem.bytes(), *(Path(source).read_bytes() for source in sources)]
                path = self._folder / f"authorities-{len(self._bundles)}.pem"
                path.write_bytes(b"\n".join(texts))
                self._bundles[theirs] = str(path)
            return self._bundles[theirs]

    def context_for(self, host: str) -> ssl.SSLContext:
        """For a server that speaks as this host."""
        with self._lock:
            if host not in self._contexts:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.set_alpn_protocols(["http/1.1"])
                self._issuer.issue_cert(host).configure_cert(context)
                self._contexts[host] = context
            return self._contexts[host]

    @functools.cached_property
    def _issuer(self) -> Any:
        import trustme

        return trustme.CA(organization_name="aes", path_length=0)

    @functools.cached_property
    def _folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="aes-authorities-"))
        atexit.register(_remove, folder, os.getpid())
        return folder


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A fork inherits the exit functions.
        shutil.rmtree(folder, ignore_errors=True)
