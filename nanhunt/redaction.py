"""Keep passwords and tokens out of all that nanhunt prints, or writes for others to read.

A secret is known by its shape, or by the name that it is given. One that a command or the
environment holds is also remembered, and masked wherever it turns up again, as in an error message.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

MASK = "REDACTED"
_SECRET_WORDS = re.compile(
    r"(.*(password|passwd|passphrase|secret|apikey)|pass|pwd?|pat|auth(orization)?|cookie"
    r"|credentials?|signature|sig|webhook)"
)
# A token or a key is often no secret in training: `--eos-token`, `--text-key`.
_OF_A_SERVICE = re.compile(r"api|access|auth|secret|private|session|client|account|license|bearer")
_SHORTEST_KEY = 12

_SHAPES = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|sk-(?=[\w-]*\d)[\w-]{20,}|xox[a-z]-[\w-]{10,}|AIza[\w-]{30,}|wandb_v1_\w{20,}"
    r"|(AKIA|ASIA)[A-Z0-9]{16}|eyJ[\w-]{10,}(\.[\w-]{10,}){0,2}=*)"
)
# In each of these, the group `value` is the secret.
_PLACES = (
    re.compile(r"://[^\s/:@]*:(?!\d+(?:/|$))(?P<value>[^\s'\"]+)@"),
    re.compile(r"://(?P<value>[\w-]{20,})@"),
    re.compile(r"(?i)\b(bearer|authorization: \w+) (?P<value>[\w.~+/=-]{12,})"),
    re.compile(r"/(api/webhooks|hooks\.slack\.com)/(\w+/)+(?P<value>[\w-]{12,})"),
    re.compile(r"/bot(?P<value>\d+:[\w-]{20,})"),
)
# In each of these, `value` is a secret if `name` says so: a literal, a URL's query, a line of YAML.
_NAME = r"(?<![\w.-])(?P<name>[\w.-]+)"
_NAMED_IN_TEXT = (
    re.compile(_NAME + r"['\"\]]* *[=:] *(?P<quote>['\"])(?P<value>[^'\"\s]+)(?P=quote)"),
    re.compile(r"[?&;](?P<name>[\w.-]+)=(?P<value>[^\s&;'\"#]+)"),
    re.compile(r"(?m)^[ +-]*(?P<name>[\w.-]+): +(?P<value>[\w/+=.-]*\d[\w/+=.-]*) *$"),
)
# A command holds no code, so there a bare value counts too, also inside the text of `sh -c`.
_BARE = r"['\"]?(?P<value>[^\s'\"]+)"
_NAMED_IN_COMMAND = (
    re.compile(_NAME + "=" + _BARE),
    re.compile(r"(?<!\S)(?P<name>--?[\w.-]+) +(?!-)" + _BARE),
    re.compile(r"^(?P<name>[\w-]+): +" + _BARE + "$"),
)

_known: set[str] = set()


def redact(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    for pattern in (*_PLACES, *_NAMED_IN_TEXT):
        text = pattern.sub(_without_value, text)
    return _SHAPES.sub(MASK, text)


def redact_command(words: Sequence[str]) -> list[str]:
    masked = []
    for before, word in zip(["", *words], words, strict=False):
        for secret in _secrets_in(word, before):
            word = _without(word, secret)
        masked.append(redact(word))
    return masked


def command_line(words: Sequence[str]) -> str:
    """A command as it is shown."""
    return shlex.join(redact_command(words))


def redact_document(value: Any) -> Any:
    """JSON data, with each `command` taken as the words of one."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list | tuple):
        return list(map(redact_document, value))
    if not isinstance(value, dict):
        return value
    masked = {key: redact_document(item) for key, item in value.items()}
    if isinstance(value.get("command"), list):
        masked["command"] = redact_command(value["command"])
    return masked


def remember(words: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
    """From now on, mask the secrets of this command and environment in any text."""
    pairs = [(word, before) for before, word in zip(["", *words], words, strict=False)]
    pairs += [(value, f"--{name}") for name, value in (environment or {}).items()]
    for word, before in pairs:
        # Masking an everyday word everywhere would garble the report, and give the secret away.
        secrets = _secrets_in(word, before)
        _known.update(each for each in secrets if len(each) >= 6 and not _is_plain_word(each))


def _secrets_in(word: str, before: str) -> list[str]:
    is_a_value = before.startswith("-") and "=" not in before and not word.startswith("--")
    if is_a_value and _is_secret(before, word):
        return [word]
    patterns = (*_PLACES, *_NAMED_IN_TEXT, *_NAMED_IN_COMMAND)
    matches = (match for pattern in patterns for match in pattern.finditer(word))
    return [match["value"] for match in matches if _holds_secret(match)]


def _without(word: str, secret: str) -> str:
    """Only where it stands as a value: a password may also be the user's name."""
    return re.sub(rf"(?<![^\s=:'\"/]){re.escape(secret)}(?![\w:=])", MASK, word)


def _without_value(match: re.Match[str]) -> str:
    if not _holds_secret(match):
        return match[0]
    start, end = (position - match.start() for position in match.span("value"))
    return match[0][:start] + MASK + match[0][end:]


def _holds_secret(match: re.Match[str]) -> bool:
    return "name" not in match.groupdict() or _is_secret(match["name"], match["value"])


def _is_secret(name: str, value: str) -> bool:
    *others, last = ["", *re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])", name)]
    is_a_setting = value.lower() in ("", "true", "false", "none", "0", "1") or value[0] == "$"
    if is_a_setting or (os.sep in value and os.path.exists(value)):
        return False
    if _SECRET_WORDS.fullmatch(last.lower()):
        return True
    if not last.lower().endswith(("token", "key")):
        return False
    return bool(_OF_A_SERVICE.search((others[-1] + last).lower())) or _looks_random(value)


def _looks_random(value: str) -> bool:
    is_one_word = re.fullmatch(r"[\w+/=.:~-]+", value) is not None
    return is_one_word and len(value) >= _SHORTEST_KEY and not _is_plain_word(value)


def _is_plain_word(value: str) -> bool:
    """Such as `postgres`, `input_ids` or `val/top1_accuracy`."""
    return all(re.fullmatch(r"[a-z]{0,12}\d?", part) for part in re.split(r"[_/.]", value))
