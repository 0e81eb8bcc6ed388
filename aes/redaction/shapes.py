"""Telling a credential from ordinary text by its form, and searching a text for many of them at once.

Every transcript of a green replay passes here. So a text is first cut down to its long runs of the characters that
keys are made of, at the speed of `bytes.translate`, and only those runs are examined.
"""

import re
import string
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct, field

_SHAPES = (
    r"sk-[\w-]{20,}",  # OpenAI, Anthropic and the many services that follow them
    r"(?:[sr]k_(?:live|test|prod)|whsec|gh[opsur]|github_pat|hf|gsk|r8|npm|lsv2_(?:pt|sk)|pcsk|sbp|sb_secret|ntn"
    r"|lin_api|do[opr]_v1|shp(?:at|ca|pa|ss)|sntry[su]|glsa|figd|phx|nfp|pscale_(?:tkn|pw)|sq[apu]|pypi)_[\w-]{16,}",
    r"(?:gl(?:pat|ptt|rt|dt)|xox[abeprs]|xapp|xai|pplx|tvly|nvapi|csk|GOCSPX|xkeysib|sq0(?:atp|csp))-[\w-]{16,}",
    r"(?:AIza|ATATT3|pypi-AgE|ya29\.|hv[sb]\.|dp\.(?:pt|st)\.|AGE-SECRET-KEY-1|PMAK-|pat-(?:na|eu)1-)[\w-]{30,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b|(?:ABSK|bedrock-api-key-)[A-Za-z0-9+/]{100,400}={0,2}(?![\w+/])",  # AWS
    r"(?:dapi|SK)[0-9a-f]{32}\b|[0-9a-f]{32}-us\d\d?\b",  # Databricks, Twilio and Mailchimp
    r"SG\.[\w-]{16,}\.[\w-]{16,}",  # SendGrid
    r"[MNO][\w-]{23,27}\.[\w-]{6}\.[\w-]{27,}",  # Discord
    r"eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]{8,}",  # A JSON Web Token
)
_SHAPED = re.compile(
    rf"(?:(?<![\w+-])|(?<=%[0-9A-F]{{2}})|(?<=[a-z]{{3}}-))({'|'.join(_SHAPES)})"
    r"|(?:(?<![\w+-])|(?<=bot))(\d{6,12}:[\w-]{34,35})(?![\w-])"  # Telegram
    r"|(?:hooks\.slack\.com/\w+/\w+/\w+|discord(?:app)?\.com/api/webhooks/\d+)/([\w-]{16,})",
    re.ASCII,
)
_ASSIGNED = r"""=\\*["']?([^\s"'\\()]{4,}+)(?<!,)(?!\()"""
_PASSWORDS = {
    "://": re.compile(r"://[^/\s:@\"\\]*+:([^/\s@\"\\?#]++)@"),
    "PASS": re.compile(rf"PASS(?:WORD|WD|PHRASE|(?<=_PASS)){_ASSIGNED}"),
    "SECRET=": re.compile(f"SECRET{_ASSIGNED}"),
    "PRIVATE KEY": re.compile(
        r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\+[nr])*+((?:[\w+/=:,\s]|\\+[nr/]|-(?!-)){40,}+)-----END"
    ),
}
"""In a URL, a line of a `.env` file or a PEM block, each by the text that it begins with."""
_TEMPLATE = re.compile(r"(?i)[$<{%\[*&].*|(your|my|the)?[-_]?(pass(word)?|pwd|secret)([-_]here)?|x+|\.+|true|false")
_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z]{2})(?=[A-Z][a-z]{2})")
_WORD = re.compile(r"(?:[A-Z]{1,14}|[A-Z]?[^\W\dA-Z_]{1,14})\d{0,4}|\d{0,8}|\d{1,4}[a-z]{1,2}")
_STAND_IN = re.compile(
    r"(?i)sk|x+|api|key|token|secret|pass(word)?|test|dummy|fake|mock|none|null|undefined|empty|missing|unset|unused"
    r"|not|changeme|placeholder"
)
_KEY_CHARACTERS = f"{string.ascii_letters}{string.digits}_-+/.:=~%".encode()
_AS_MASK = bytes(ord("k") if byte in _KEY_CHARACTERS else ord(" ") for byte in range(256))
_LONG_RUN = re.compile(b"k" * 16 + b"k*")
_GRAM = 8
_PIECE = re.compile("." * _GRAM)


def is_words(value: str) -> bool:
    """Whether a value is made of words and short numbers, as names are and random keys are not."""
    return all(map(_WORD.fullmatch, _BETWEEN_WORDS.split(value)))


def is_ordinary(value: str) -> bool:
    """Whether a value reads as a name, such as `acme-support`, and not as a key or as a stand-in for one."""
    return bool(value) and is_words(value) and not any(map(_STAND_IN.fullmatch, _BETWEEN_WORDS.split(value)))


def issued_keys(text: str) -> Iterator[str]:
    """Yield the keys that their services mark, so that they are known under any name or none."""
    return (key for found in _SHAPED.findall(text) for key in found if key and not is_words(key))


def passwords(text: str) -> list[re.Match[str]]:
    """The places that hold a password or a private key, however common its text is. It is group 1."""
    places = [found for start, pattern in _PASSWORDS.items() if start in text for found in pattern.finditer(text)]
    return [found for found in places if not _TEMPLATE.fullmatch(found[1])]


def long_runs(text: str) -> list[tuple[int, int]]:
    """The start and end of each run of 16 or more of the characters that keys are made of."""
    written = text.encode("ascii", "replace").replace(b"\\n", b"  ").replace(b"\\t", b"  ")
    return [run.span() for run in _LONG_RUN.finditer(written.translate(_AS_MASK))]


class TextIndex(Struct):
    """A set of texts that only grows. Finding those that another text holds takes no longer as it does.

    A long run is sampled at every eighth character, so each text is filed under one piece for each alignment.
    """

    _by_piece: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _without_a_run: list[str] = []

    def add(self, text: str) -> None:
        runs = long_runs(text)
        if not runs:
            self._without_a_run.append(text)
            return
        start, end = max(runs, key=lambda run: run[1] - run[0])
        for first in range(start + 1, start + 1 + _GRAM):  # After a backslash, its first letter may be an escape.
            pieces = [text[at : at + _GRAM] for at in range(first, end - _GRAM + 1, _GRAM)]
            self._by_piece[min(pieces, key=lambda piece: len(self._by_piece.get(piece, ())))].append(text)

    def found_in(self, text: str, runs: list[tuple[int, int]]) -> list[str]:
        """Those that a text holds. `runs` are its `long_runs`."""
        known = {piece for run in runs for piece in filter(self._by_piece.get, _PIECE.findall(text, *run))}
        likely = {each for piece in known for each in self._by_piece[piece]}
        return [each for each in (*self._without_a_run, *likely) if each in text]
