"""Masks credentials in the text that we capture ourselves, such as an exception's message, before it is stored.

A secret is known by its place (a URL's password), by the name that it is given under (`--token=...`), or by being
the value of a secret-named environment variable. Each finder yields the ranges of one kind, and `mask` replaces
them all at once, so no finder sees another's output.

The text may be long and may come from anywhere, so every finder is linear in it: a pattern either has a bounded
width, or is searched for again only past what it has consumed.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from instrument._real import os

MASK = "***"
Range = tuple[int, int]

# A name is secret by its last word: `db_password` is, and `password_file` and `max_tokens` are not.
_SECRET_ENDINGS = "password passwd passphrase secret token apikey credential credentials authorization cookie".split()  # noqa: SIM905
# These are also words of prose, as in "forward pass: out of memory".
_AMBIGUOUS_WORDS = ("pass", "pwd", "auth", "sig", "signature", "pat")
_KINDS_OF_SECRET_KEY = {"access", "account", "api", "app", "auth", "client", "encryption", "license", "master"} | {
    "private", "secret", "session", "shared", "signing", "subscription",
}  # fmt: skip
# A tokenizer's tokens, a table's keys, and exceptions such as `InvalidToken`.
_HARMLESS_KINDS = {"bos", "cls", "eos", "mask", "next", "pad", "per", "sep", "special", "stop", "unk"} | {
    "cache", "foreign", "partition", "primary", "public", "sort", "bad", "expired", "invalid", "unexpected",
}  # fmt: skip
# A variable whose name ends so tells of a secret, and does not hold it.
_DESCRIBING_WORDS = {"count", "dir", "enabled", "endpoint", "file", "id", "length", "limit", "method", "mode"} | {
    "name", "path", "size", "sock", "timeout", "ttl", "type", "uri", "url", "user", "username",
}  # fmt: skip
_NO_SECRETS = {"", "none", "null", "true", "false"}
_LONGEST_NAME = 80
# A variable's value is masked wherever it occurs if it is long, and if it is short only where it is a whole word.
_SHORTEST_VALUE, _LONG_VALUE = 4, 8
# Text may reach us cut short, as pytest's `'abc123...789'` does. What is left of a long value is masked too.
_SHORTEST_PIECE = 6
_CUTS = ("...", "…", "\n")
_MOST_OF_OTHERS = 2000
_SHORTEST_MEAN_WORD = 4


class _Patterns:
    """Compiled on first use, since every program that imports us imports this module."""

    def __init__(self) -> None:
        endings = "|".join([*_SECRET_ENDINGS, *_AMBIGUOUS_WORDS, "key"])
        self.sign = re.compile(f"{endings}|://|bearer |-u")
        self.ending = re.compile(rf"(?:{endings})_?[0-9]{{0,2}}(?![\w.-])")
        self.name_backwards = re.compile(r"[\w.-]*")
        self.word = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
        # The name may end a string or a subscript, and in source code it may have a type.
        self.separator = re.compile(
            r"""(?P<closed>\\{0,3}["']\]?)?
                (?: (?P<equals>(?::\ ?str)?\ {0,20}(?:=>|==|:?=)\ {0,20})
                  | (?P<colon>\ ?:(?!:)[ \t]{0,20})
                  | (?P<comma>,\ ?)
                  | [ \t]{1,20} )""",
            re.VERBOSE,
        )
        self.opening_quote = re.compile(r"""[bfru]{0,2}(\\{0,3}["'])(?![\s,)\]}])""")
        self.scheme = re.compile(r"(?:basic|bearer|digest|token|apikey) +", re.IGNORECASE)
        # A password may hold any punctuation, so that ends it only where another parameter follows.
        self.bare_value = re.compile(r"""(?:(?![&;,][\w.-]{1,40}=|\\[n"'])[^\s"'])*""")
        self.rest_of_line = re.compile(r"""[^\n"']*""")
        self.until = {quote: re.compile(rf"(?:[^\\\n{quote}]|\\.)*") for quote in "\"'"}
        self.url = re.compile(r"""://((?:(?!://)[^\s"<>])*)""")
        self.port = re.compile(r"[0-9]{1,5}[/?#,;']")
        self.bearer = re.compile(r"Bearer +([\w.~+/=-]{16,})")
        # As curl takes it. Docker's `-u 1000:1000` names a user and a group.
        self.login = re.compile(
            r"""(?<![\w-])(?:-u|--user|--proxy-user)(?:["'],\ ?|[ =])["']?
                [\w.@+-]{1,80}:(?!//|[0-9]{1,6}(?![^\s"']))([^\s"']+)""",
            re.VERBOSE,
        )
        self.private_key = re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----((?:[^-]|-(?!----))*)")
        self.frame = re.compile(r'^[ |]{0,80}File "[^"\n]*", line \d+.*(?:\n[ |]{0,80}    (?!File ")(.*))?', re.M)
        self.literal = re.compile(r"""(?:"((?:[^\\"]|\\.)*)"?|'((?:[^\\']|\\.)*)'?|#(.*))""")
        self.long_word = re.compile(r"[A-Za-z0-9_+/=.-]{16,}")
        # How the tokens of some much-used services begin.
        self.token_prefix = re.compile(
            r"[sr]k[-_]|gh[oprsu]_|github_pat_|glpat-|xox[a-z]-|hf_[^\W_]{16}|A[KS]IA|AIza|eyJ"
        )
        self.run = re.compile(r"[A-Za-z0-9]{16,}")
        # A path has slashes too, but is seldom so long without a dot, a dash or an underscore.
        self.base64 = re.compile(r"^(?=.*[a-z][A-Z])[A-Za-z0-9+/=]{32,}$")
        self.piece = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")


_patterns = functools.cache(_Patterns)


def mask(text: str) -> str:
    """`text` with `***` for each secret. Mask before cutting a text short: half a URL cannot be recognized."""
    secrets = _environment.secrets()
    # Most text has no sign of a secret, and a program may raise an exception in every span.
    has_a_piece = any(secret[:_SHORTEST_PIECE] in text or secret[-_SHORTEST_PIECE:] in text for secret in secrets)
    if not has_a_piece and not _patterns().sign.search(text.lower()):
        return text
    return _replace(text, _find(text, secrets))


def mask_source(line: str) -> str:
    """As `mask`, for a line of Python. Here a literal that looks random is taken for a token, under any name."""
    return _replace(line, [*_in_source(line, _environment.secrets()), *_tokens_in_source(line)])


def is_secret_name(name: str) -> bool:
    """Whether a variable, a parameter or a flag of this name holds a secret."""
    return bool(_patterns().sign.search(name.lower())) and _is_secret(name, _words(name))


def _replace(text: str, ranges: Iterable[Range]) -> str:
    pieces, done = [], 0
    for start, end in sorted(ranges):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def remember(variables: Mapping[str, str]) -> None:
    """Also mask the secrets among these variables of another process, whose text is about to be masked."""
    _environment.remember(variables)


def _find(text: str, secrets: frozenset[str]) -> Iterator[Range]:
    """A traceback's frames are treated apart: a file's name is left whole, and a line of source is read as code."""
    done = 0
    for frame in _patterns().frame.finditer(text) if 'File "' in text else ():
        yield from _shifted(_in_prose(text[done : frame.start()], secrets), done)
        if source := frame[1]:
            yield from _shifted(_in_source(source, secrets), frame.start(1))
        done = frame.end()
    yield from _shifted(_in_prose(text[done:], secrets), done)


def _shifted(ranges: Iterator[Range], offset: int) -> Iterator[Range]:
    return ((start + offset, end + offset) for start, end in ranges)


def _in_prose(text: str, secrets: frozenset[str]) -> Iterator[Range]:
    yield from _by_form(text)
    for secret in secrets:
        yield from _occurrences(text, secret)
        if len(secret) >= _LONG_VALUE:
            yield from _starts_before_a_cut(text, secret)
            backwards = _starts_before_a_cut(text[::-1], secret[::-1])
            yield from ((len(text) - end, len(text) - start) for start, end in backwards)


def _occurrences(text: str, secret: str) -> Iterator[Range]:
    start = text.find(secret)
    while start >= 0:
        end = start + len(secret)
        is_whole_word = not text[start - 1 : start].isalnum() and not text[end : end + 1].isalnum()
        if len(secret) >= _LONG_VALUE or is_whole_word:
            yield start, end
        start = text.find(secret, end)


def _starts_before_a_cut(text: str, secret: str) -> Iterator[Range]:
    start = text.find(secret[:_SHORTEST_PIECE])
    while start >= 0:
        end = start
        while end - start < len(secret) and text[end : end + 1] == secret[end - start]:
            end += 1
        if end == len(text) or text.startswith(_CUTS, end):
            yield start, end
        start = text.find(secret[:_SHORTEST_PIECE], end)


def _in_source(line: str, secrets: frozenset[str]) -> Iterator[Range]:
    """Only a literal or a comment can hold a secret: `token = fetch(user)` stays readable."""
    literal_starts = set()
    for literal in _patterns().literal.finditer(line):
        contents = literal.lastindex or 0
        literal_starts.add(literal.start(contents))
        yield from _shifted(_in_prose(literal[contents], secrets), literal.start(contents))
    yield from (found for found in _named_values(line) if found[0] in literal_starts)


def _tokens_in_source(line: str) -> Iterator[Range]:
    patterns = _patterns()
    for literal in patterns.literal.finditer(line):
        for word in patterns.long_word.finditer(line, *literal.span(literal.lastindex or 0)):
            runs = patterns.run.findall(word[0]) + patterns.base64.findall(word[0])
            if patterns.token_prefix.match(word[0]) or any(map(_looks_random, runs)):
                yield word.span()


def _looks_random(run: str) -> bool:
    """A name such as `DataFrameGroupBy` is made of words, and a random text falls into short pieces."""
    pieces = _patterns().piece.findall(run)
    is_mixed = sum(map(str.isdecimal, pieces)) > 1
    return is_mixed or len(run) < _SHORTEST_MEAN_WORD * len(pieces)


def _by_form(text: str) -> Iterator[Range]:
    yield from _named_values(text)
    if "://" in text:
        yield from _url_passwords(text)
    if "Bearer " in text:
        yield from (match.span(1) for match in _patterns().bearer.finditer(text))
    if "-u" in text:
        yield from (match.span(1) for match in _patterns().login.finditer(text))
    if "PRIVATE KEY" in text:
        yield from (match.span(1) for match in _patterns().private_key.finditer(text))


def _url_passwords(text: str) -> Iterator[Range]:
    """People do not escape a password, so it may hold `/`, `#` or `@`. A user's name may be an email address."""
    for match in _patterns().url.finditer(text):
        rest, start = match[1], match.start(1)
        user, colon, after_colon = rest.partition(":")
        has_password = colon and "/" not in user and "[" not in user and not _patterns().port.match(after_colon)
        if has_password and "@" in after_colon:
            end = _end_of_password(rest, len(user))
            if end > len(user) + 1:
                yield start + len(user) + 1, start + end
        # Git hosts and error trackers take a token in place of the user's name.
        name, at, _ = user.partition("/")[0].partition("@")
        is_web = text.endswith(("http", "https"), 0, match.start())
        if is_web and len(name) >= 20 and (at or (has_password and "@" in after_colon)):
            yield start, start + len(name)


def _end_of_password(url: str, start: int) -> int:
    """The last `@`, unless that is plainly in the path, as in `user:password@example.com/repo@v1`."""
    path = url.find("/", url.index("@", start))
    if path >= 0:
        before_host = url.rindex("@", 0, path)
        if "." in url[before_host:path]:
            return before_host
    return url.rindex("@")


def _named_values(text: str) -> Iterator[Range]:
    """The values in `token=x`, `--token x`, `"token": "x"`, `'--token', 'x'` and the like."""
    patterns, at = _patterns(), 0
    # This is much faster than a pattern that ignores case. Only "İ" would change the length.
    lowered = text.replace("İ", "i").lower()
    while ending := patterns.ending.search(lowered, at):
        at = ending.end()
        separator = patterns.separator.match(text, at)
        if separator is None:
            continue
        name = _prefix(patterns.name_backwards, text[max(0, at - _LONGEST_NAME) : at][::-1], 0)[::-1]
        before = text[at - len(name) - 1 : at - len(name)]
        if not _introduces_secret(name, before, separator):
            continue
        start, end = _value(text, name, before, separator)
        if text[start:end].lower() not in _NO_SECRETS:
            yield start, end
        at = max(at, end)


def _prefix(pattern: re.Pattern[str], text: str, start: int) -> str:
    match = pattern.match(text, start)
    return match[0] if match else ""


def _introduces_secret(name: str, before: str, separator: re.Match[str]) -> bool:
    words = _words(name)
    is_flag = name.startswith("-")
    if separator["comma"]:
        # A list of words, unless it is a command, a header's pair or the arguments of `os.environ.get`.
        is_pair = is_flag or name.isupper() or words[-1:] == ["authorization"]
        return bool(separator["closed"]) and is_pair and _is_secret(name, words)
    if not separator["equals"] and not separator["colon"]:
        return is_flag and not separator["closed"] and _is_secret(name, words)
    if words == ["key"]:
        return is_flag or before in ("?", "&")
    in_prose = separator["colon"] and not separator["closed"]
    if in_prose and len(words) == 1 and words[0] in _AMBIGUOUS_WORDS:
        return False
    return _is_secret(name, words)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _patterns().word.findall(name)]


def _is_secret(name: str, words: list[str]) -> bool:
    kind, last = ["", "", *words][-2:]
    if kind in _HARMLESS_KINDS and last in ("token", "key"):
        return False
    if last == "key":
        return kind in _KINDS_OF_SECRET_KEY or name.isupper() or name == "--key"
    if last.endswith("key"):
        return last.removesuffix("key") in _KINDS_OF_SECRET_KEY
    return last in _AMBIGUOUS_WORDS or last.endswith(tuple(_SECRET_ENDINGS))


def _value(text: str, name: str, before: str, separator: re.Match[str]) -> Range:
    patterns, start = _patterns(), separator.end()
    if opening := patterns.opening_quote.match(text, start):
        quote, start = opening[1], opening.end()
        if len(quote) == 1:
            return start, start + len(_prefix(patterns.until[quote], text, start))
        # The quote is escaped, as in the `repr` of JSON text.
        return start, start + len(_prefix(patterns.rest_of_line, text, start).rstrip("\\"))
    is_flag = name.startswith("-")
    if separator["comma"] or (is_flag and not separator["equals"] and text.startswith("--", start)):
        return start, start
    if is_flag and separator["equals"] and before in patterns.until:
        # One word of a command, which may hold spaces.
        return start, start + len(_prefix(patterns.until[before], text, start))
    if separator["colon"] and name.lower().endswith("cookie"):
        return start, start + len(_prefix(patterns.rest_of_line, text, start))
    start += len(_prefix(patterns.scheme, text, start))
    return start, start + len(_prefix(patterns.bare_value, text, start).rstrip(".,;:)]}>"))


class _Environment:
    """The secrets in the environment, and those that were there at our import: programs often remove one once read."""

    def __init__(self) -> None:
        self._at_import = dict(self._variables())
        self._of_others: frozenset[str] = frozenset()
        """The secrets of other processes. Two may give one name different values."""
        self._known: tuple[tuple[Any, ...], frozenset[str]] | None = None
        """The names and values as they last were, and the secrets among them."""

    @staticmethod
    def _variables() -> Any:
        """Undecoded where possible, which takes a microsecond to compare, and not a hundred."""
        environ = sys.modules["os"].environ
        return getattr(environ, "_data", environ)

    def remember(self, variables: Mapping[str, str]) -> None:
        found = _spelled_secrets(variables.items())
        if not found <= self._of_others:
            # A job may give each of a million processes a token of its own. The latest are always kept.
            self._of_others = found if len(self._of_others) > _MOST_OF_OTHERS else self._of_others | found
            self._known = None

    def secrets(self) -> frozenset[str]:
        known, variables = self._known, self._variables()
        state = (*variables, *variables.values())
        if known is None or known[0] != state:
            pairs = {*self._at_import.items(), *dict(variables).items()}
            known = self._known = state, _spelled_secrets(pairs) | self._of_others
        return known[1]


def _spelled_secrets(variables: Iterable[tuple[Any, Any]]) -> frozenset[str]:
    found = (each for name, value in variables for each in _secrets_in(os.fsdecode(name), os.fsdecode(value)))
    return frozenset(spelling for each in found for spelling in _spellings(each))


def _secrets_in(name: str, value: str) -> Iterator[str]:
    """All of a secret-named variable, and the secret parts of any, such as the password in `DATABASE_URL`."""
    found = [value[start:end] for start, end in _by_form(value)]
    if _is_secret_variable(name, value):
        found.append(value.strip().strip("\"'"))
    if name.startswith("OTEL_") and name.endswith("_HEADERS"):
        values = [header.partition("=")[2].replace("%20", " ").split() for header in value.split(",")]
        found += [words[-1] for words in values if words and len(words[-1]) >= _LONG_VALUE]
    return (each for each in found if len(each) >= _SHORTEST_VALUE and each.lower() not in _NO_SECRETS)


def _is_secret_variable(name: str, value: str) -> bool:
    """The secret word need not be the last, as in `GITHUB_TOKEN_READONLY`."""
    words = _words(name)
    if not words or name == "PWD" or words[-1] in _DESCRIBING_WORDS:
        return False
    if words[-1] == "credentials" and value.startswith(("/", ".", "~")):
        return False  # The path of the file that holds them.
    return any(_is_secret(name.upper(), words[:count]) for count in range(1, len(words) + 1))


def _spellings(secret: str) -> set[str]:
    """As it is, as `repr` and JSON escape it, and as a URL does."""
    in_url = "".join(
        chr(byte) if byte < 128 and (chr(byte).isalnum() or byte in b"_.-~") else f"%{byte:02X}"
        for byte in os.fsencode(secret)
    )
    escaped = repr(secret)[1:-1]
    in_urls = {in_url, in_url.replace("%2F", "/"), in_url.replace("%20", "+")}
    return {secret, escaped, escaped.replace('"', '\\"'), repr(os.fsencode(secret))[2:-1], *in_urls}


_environment = _Environment()
