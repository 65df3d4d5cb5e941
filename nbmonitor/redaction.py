"""Keeps credentials and the home folder out of the text that a run collects.

A credential is known by its key (`hf_token`), by its place (a URL's password, a signature, a
header), by its shape (`ghp_...`), or by having been seen in the config or the environment.
Every pattern takes time in proportion to the text.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import unquote

from nbmonitor.records import Entry, Finding, Media

R = TypeVar("R")

REDACTED = "<redacted>"

# What a key says of its value:
#   secret: every text under it is a credential, and so is a number as long as a PIN.
#   token:  its text is one, unless that looks like a vocabulary's, such as "<pad>".
#   likely: the same, unless it is a short plain word, as in pool_token="mean".
#   maybe:  its text is one if it looks random.
Sensitivity = Literal["maybe", "likely", "token", "secret"] | None


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_SECRET_ENDINGS = _words(
    "password passwords passwd passphrase passcode dbpass secret secrets credential credentials "
    "creds apikey apikeys accesskey secretkey privatekey authkey authorization bearer cookie "
    "cookies webhook jwt"
)
_SERVICES = _words(
    "wandb openai anthropic hf huggingface hub kaggle comet neptune mlflow aws azure databricks "
    "github gitlab slack"
)
_KEY_OWNERS = _SERVICES + _words(
    "api access secret private auth account license licence signing encryption subscription app "
    "application consumer master service shared ssh deploy refresh bot"
)
_VOCABULARY = _words(
    "eos bos eot eod eom sos pad padding unk unknown sep cls mask special start end stop blank oov "
    "image img video audio vision delimiter placeholder initializer class instance trigger prefix "
    "suffix boi eoi boa eoa per next last first"
)
_PASSES = _words("forward backward first second last multi single one two low high band eval")
# With one of these at its end, a key describes a credential without holding it.
_DESCRIPTIONS = _words(
    "file path dir folder env var name type kind mode size length len dim bits count weight "
    "policy format source provider"
)
# A credential is looked for in error texts, and if it is long in other settings too: a short one
# may be a word that they have for another reason.
_SHORTEST_IN_TEXT, _SHORTEST_IN_SETTINGS, _MOST_KNOWN = 6, 12, 200

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_VOCABULARY_TOKEN = re.compile(r"\s*(?:<.*>|\[.*\]|.{0,3}|none|None|basic|oauth2?)\s*", re.DOTALL)
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{1,10}")
_RANDOM = re.compile(
    r"(?:(?=[^\d]*\d)(?=.*[A-Za-z0-9]{16})|(?=.*[A-Za-z]{32}))[\w+/=.~-]+"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)
_TOKENS = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)"
    r"|(?<![\w-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-(?=[\w-]{0,20}[A-Za-z0-9]{16})[\w-]{20,}|xox[abeprs]-[\w-]{10,}|wandb_v1_\w{30,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}|ya29\.[\w-]{20,}|dapi[0-9a-f]{32}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
    r"|(?<=office\.com/webhookb2/)[\w/@-]+"
    r"|(?<=api\.telegram\.org/bot)[\w:-]+",
    re.DOTALL,
)
_BEARER = re.compile(r"(?<=\b[Bb]earer )[\w.~+/=-]{6,}")
_URL_USER = re.compile(r"(?<=://)[^\s/:@]{1,200}:[^\s/@]{1,200}(?=@)")
# A password may hold a slash, but "host:8080/model@main" holds no password. Azure's storage puts
# a container's name before the @. `Path` makes one slash of a URL's two.
_USER = re.compile(
    r"(?<=://)(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)"
    r"(?:[^\s/?#]{1,2000}|[^\s/:@]{0,200}:(?!\d+[/?#])\S{1,200}?)(?=@[^\s@/]*(?:[/\s]|\Z))"
    r"|(?<=\w\w:/)(?:[^\s/?#]{1,2000}(?=@[^\s@/.]+\.[a-z])|[^\s/:]{1,200}:[^\s/]{1,200}(?=@))"
    r"|(?<![^\s'\"=/])(?!mailto:)[\w.-]{1,80}:[^\s/'\"]{1,200}(?=@[\w-]+\.[a-z])"
    r"|(?:(?<=\s-u )|(?<='-u', ')|(?<=--user )|(?<='--user', '))[\w.@-]{1,80}:[^\s']+"
)
_COOKIES = re.compile(r"(?<=\bCookie: )[^\n'\"]+")
_QUERY = re.compile(r"(?P<before>[?&](?P<key>[\w.;-]{1,80})=)(?P<value>[^\s&#'\"<>]+)")
_QUERY_SECRETS = re.compile(
    r"(?i)(?:.*[-_;])?(?:sig|signature|hmac|policy)|(?:rl)?key|code|key-pair-id"
)
# key=value, "key": "value", --key value, and ("key", "value") as in headers and argument lists.
_SETTING = re.compile(
    r"""(?<![\w.-])(?P<key>[\w.-]{2,80})
    (?:(?:\\?['"])?[ \t]{0,8}[=:][ \t]{0,8}|(?P<spaced>[ ]|['"],[ ]?(?=b?['"])))""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""(?:b?(?P<quote>\\?['"]))?(?:(?:Bearer|Basic|Token)[ ])?
    (?P<value>(?(quote)(?:(?!(?P=quote)).)*
        |(?:\([^()]{0,2000}\)|\[[^\[\]]{0,2000}\]|\{[^{}]{0,2000}\}|[^\s,;&'")\]}]+)))""",
    re.VERBOSE,
)
# A setting in logged text: a table's row, or a quoted value. Anything looser may be prose.
_LISTED = re.compile(
    r"""(?<![\w.-])(?P<key>[\w.-]{2,80})[*`]{0,2}
    (?:['"]?[ ]?[:=][ ]?(?P<quote>['"])|[ ]{0,80}\|[ ]{0,80})
    (?=(?P<value>(?(quote)[^'"\n]|[^\s|]){1,2000}))""",
    re.VERBOSE,
)
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_NUMBER = re.compile(r"[-+]?\d{1,9}(?:\.\d*)?\.?")
# A harmless value is searched for further settings only up to this length, which bounds the time.
_LONGEST_NESTING = 200

# By topic, the field with text of our own collecting. A batch's metadata is what the user logged.
_COLLECTED = {
    "session": "config",
    "config": "config",
    "model": "optimizers",
    "status": "error",
    "gap": "reason",
    "incident": "message",
}


class Redactor:
    """Also finds the credentials of `config` and the environment wherever they turn up."""

    def __init__(self, config: Any = None) -> None:
        self._credentials: set[str] = set()
        # Without paths, as PWD is no password.
        environment = {key: value for key, value in os.environ.items() if not os.path.isabs(value)}
        self.learn([environment, config])

    def learn(self, config: Any) -> None:
        """Look for the credentials of this config too."""
        found = (each for each in _credentials(config) if len(each) >= _SHORTEST_IN_TEXT)
        self._credentials.update(itertools.islice(found, _MOST_KNOWN))
        choices = "|".join(map(re.escape, sorted(self._credentials, key=len, reverse=True)))
        self._known = re.compile(rf"(?<![^\W_])(?:{choices})(?![^\W_])") if choices else None

    def record(self, record: R) -> R:
        """The record, with its collected text redacted."""
        if isinstance(record, Entry) and (key := _COLLECTED.get(record.topic, "")) in record.data:
            field = record.data[key]
            field = self.text(field) if isinstance(field, str) else self.value(field)
            return dataclasses.replace(record, data={**record.data, key: field})
        if isinstance(record, Entry) and record.topic == "evidence" and "trouble" in record.data:
            trouble = record.data["trouble"]
            # Why a step could not be run again may quote an error.
            if reason := trouble.get("origin", {}).get("reason"):
                trouble = {**trouble, "origin": {**trouble["origin"], "reason": self.text(reason)}}
                return dataclasses.replace(record, data={**record.data, "trouble": trouble})
        if isinstance(record, Media) and record.kind in ("text", "table"):
            text = record.data.decode(errors="replace")
            redacted = self._logged(text) if record.kind == "text" else self._table(text)
            if redacted != text:
                return dataclasses.replace(record, data=redacted.encode())
        if isinstance(record, Finding):
            return dataclasses.replace(record, message=self.text(record.message))
        return record

    def value(self, value: Any, sensitivity: Sensitivity = None) -> Any:
        """A JSON value, redacted at every depth."""
        if isinstance(value, Mapping):
            redacted: dict[str, Any] = {}
            for key, (item, inner) in zip(value, _items(value, sensitivity), strict=True):
                name = self.text(str(key), _SHORTEST_IN_SETTINGS)
                # Signed URLs as keys may differ only in what was taken out.
                name += f" #{len(redacted)}" if name in redacted else ""
                redacted[name] = self.value(item, inner)
            return redacted
        if isinstance(value, list | tuple):
            return [self.value(*item) for item in _items(value, sensitivity)]
        if _is_credential(value, sensitivity):
            return REDACTED
        return self.text(value, _SHORTEST_IN_SETTINGS) if isinstance(value, str) else value

    def text(self, text: str, shortest_known: int = _SHORTEST_IN_TEXT) -> str:
        """Free text, such as an error's."""
        text = self._without_known(text, shortest_known)
        for pattern in (_TOKENS, _BEARER, _USER, _COOKIES):
            text = pattern.sub(REDACTED, text)
        return without_home(_without_settings(_QUERY.sub(self._parameter, text)))

    def _logged(self, text: str) -> str:
        """Text that the user logs loses only what is surely a credential."""
        parts, copied = [], 0
        for found in _LISTED.finditer(text):
            # In a model's output, a "token" is a piece of text, and "pass" a verdict.
            key, value = found["key"], found["value"]
            sensitivity = None if key.lower() in ("token", "pass") else _sensitivity(key)
            is_sure = sensitivity in ("secret", "token") and value not in ("None", "True", "False")
            if is_sure and found.start() >= copied and _is_credential(value, sensitivity):
                parts += [text[copied : found.end()], REDACTED]
                copied = found.end("value")
        return self._without_tokens("".join([*parts, text[copied:]]))

    def _table(self, text: str) -> str:
        """A table's JSON, cell by cell."""

        def cell(found: re.Match[str]) -> str:
            redacted = self._without_tokens(value := json.loads(found[0]))
            return found[0] if redacted == value else json.dumps(redacted)

        return text if self._without_tokens(text) == text else _JSON_STRING.sub(cell, text)

    def _without_tokens(self, text: str) -> str:
        text = self._without_known(text, _SHORTEST_IN_SETTINGS)
        return _URL_USER.sub(REDACTED, _TOKENS.sub(REDACTED, text))

    def _without_known(self, text: str, shortest: int) -> str:
        known = self._known
        return (
            known.sub(lambda m: REDACTED if len(m[0]) >= shortest else m[0], text)
            if known
            else text
        )

    def _parameter(self, match: re.Match[str]) -> str:
        key, value = match["key"], match["value"]
        secret = _QUERY_SECRETS.fullmatch(key) or _is_credential(value, _sensitivity(key))
        # A parameter may be another URL, encoded.
        nested = "%" in value and _hides_credential(unquote(unquote(value)))
        return match["before"] + REDACTED if secret or nested else match[0]


def without_home(text: str | os.PathLike[str]) -> str:
    """The text or path, with the user's home folder written as `~`."""
    pattern = _home_pattern(os.path.expanduser("~"))
    return pattern.sub("~", os.fspath(text)) if pattern else os.fspath(text)


def short_path(path: Path) -> str:
    """The path from the working folder if it is below that, and otherwise `without_home`."""
    with contextlib.suppress(OSError, ValueError):
        return str(path.relative_to(Path.cwd()))
    return without_home(path)


@functools.lru_cache(maxsize=1)
def _home_pattern(home: str) -> re.Pattern[str] | None:
    homes = {Path(home)}
    with contextlib.suppress(OSError):
        homes.add(Path(os.path.realpath(home)))
    # Either slash, and the doubled backslash of a repr.
    forms = [
        r"(?:/|\\{1,2})".join(map(re.escape, re.split(r"[/\\]", str(each))))
        for each in sorted(homes, key=lambda each: -len(str(each)))
        if each.is_absolute() and each.name
    ]
    return re.compile(rf"(?<![\w.~])(?:{'|'.join(forms)})(?![\w-]|\.\w)") if forms else None


@functools.lru_cache(maxsize=4096)
def _sensitivity(key: str) -> Sensitivity:
    words = [word.lower() for word in _WORD.findall(key)]
    if not words or words[-1] in _DESCRIPTIONS:
        return None
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    pairs = itertools.pairwise(words)
    owned = any(a in _KEY_OWNERS and b in ("key", "keys", "tokens") for a, b in pairs)
    if last.endswith(_SECRET_ENDINGS) or last in ("pwd", "pw"):
        return "secret"
    if owned or last == "auth" or any(word.endswith(_SECRET_ENDINGS) for word in words):
        return "token"
    if "auth" in words and last == "header":
        return "token"
    if last.endswith("token"):
        if before in _VOCABULARY or last[:-5] in _VOCABULARY:
            return "maybe"
        return "token" if not before or before in _KEY_OWNERS else "likely"
    if last == "pass":
        return None if before in _PASSES else "token"
    if {"token", "pat"} & set(words) and set(_KEY_OWNERS) & set(words):
        return "token"
    unclear = {"key", "keys", "token", "tokens", "auth", "pat", "login"}
    return "maybe" if unclear & set(words) or last in _SERVICES else None


def _is_credential(value: Any, sensitivity: Sensitivity) -> bool:
    if not isinstance(value, str):
        return sensitivity == "secret" and isinstance(value, int) and value >= 1000
    if sensitivity in ("token", "likely"):
        is_word = sensitivity == "likely" and _PLAIN_WORD.fullmatch(value)
        return not (is_word or _VOCABULARY_TOKEN.fullmatch(value))
    return bool(value if sensitivity == "secret" else sensitivity and _RANDOM.fullmatch(value))


def _items(container: Any, outer: Sensitivity) -> Iterator[tuple[Any, Sensitivity]]:
    """Each item of a dict or list, with what its own key or the keys above say of it."""
    if isinstance(container, Mapping):
        for key, item in container.items():
            # {"name": "HF_TOKEN", "value": ...}, as job specifications list variables.
            name = container.get("name", container.get("key", key)) if key == "value" else key
            # tokens={"hub": ...} has credentials by name, where tokens=[...] has words.
            by_name = name == "tokens" and isinstance(item, Mapping)
            yield item, _stricter(outer, "likely" if by_name else _sensitivity(str(name)[-200:]))
        return
    previous = None
    for item in container:
        # ["--token", ...] in an argument list, or a pair such as ["Authorization", ...].
        named = isinstance(previous, str) and _names_next(previous, len(container) == 2, item)
        yield item, _stricter(outer, _sensitivity(str(previous)) if named else None)
        previous = item


def _names_next(word: str, is_pair: bool, following: object) -> bool:
    is_option = word.startswith("-") and not str(following).startswith("--")
    return (is_pair or is_option) and bool(re.fullmatch(r"[\w.-]{2,80}", word))


def _stricter(first: Sensitivity, second: Sensitivity) -> Sensitivity:
    order: tuple[Sensitivity, ...] = (None, "maybe", "likely", "token", "secret")
    return max(first, second, key=order.index)


def _credentials(value: Any, sensitivity: Sensitivity = None) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in _items(value, sensitivity):
            yield from _credentials(*item)
    elif isinstance(value, str):
        if _is_credential(value, sensitivity):
            yield value
        # A driver's error may name the password apart from its URL.
        yield from (user.partition(":")[2] for user in _USER.findall(value))


def _hides_credential(url: str) -> bool:
    keys = (match["key"] for match in _QUERY.finditer(url))
    signed = any(_QUERY_SECRETS.fullmatch(key) or _sensitivity(key) for key in keys)
    return signed or bool(_USER.search(url))


def _without_settings(text: str) -> str:
    parts, copied, searched = [], 0, 0
    for setting in _SETTING.finditer(text):
        key = setting["key"]
        if setting.start() < searched or not (sensitivity := _sensitivity(key)):
            continue
        if setting["spaced"] == " " and not key.startswith("--"):
            # In prose, as in "Invalid token 'x'", the next word is seldom the value.
            sensitivity = "maybe"
        if (found := _VALUE.match(text, setting.end())) is None:
            continue
        if _is_credential(_read_value(found), sensitivity):
            parts += [text[copied : found.start("value")], REDACTED]
            copied = searched = found.end()
        elif len(found[0]) > _LONGEST_NESTING:
            searched = found.end()
    return "".join([*parts, text[copied:]])


def _read_value(found: re.Match[str]) -> object:
    value = found["value"]
    if found["quote"]:
        return value
    if _NUMBER.fullmatch(value):
        return float(value.rstrip(".")) if "." in value.rstrip(".") else int(value.rstrip("."))
    if value.startswith("--") or value.lower() in ("none", "null", "true", "false"):
        return None
    # A list of strings is not to be taken for a "[PAD]".
    return value[1:-1] if value.startswith(("['", '["')) else value
