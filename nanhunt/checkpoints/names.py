"""What the names of files and folders say about a checkpoint's place in a series."""

import re
from pathlib import Path

from nanhunt.checkpoints.formats import EXPORT_SUFFIXES, SHARED_SUFFIXES, SUFFIXES

_SUFFIX = re.compile(f"({'|'.join(map(re.escape, SUFFIXES + SHARED_SUFFIXES))})+$", re.IGNORECASE)
# These numbers tell runs or shards apart; they are not progress.
_IDENTITY = r"(?<![a-z])(?:seed|fold|rank|run|trial|version|exp|lr|split|shard|part|layer|tp|pp)"
_NUMBER = r"\d+(?:\.\d+)?(?:e-?\d+)?"
_MODEL_SIZE = r"(?<![a-z\d])\d+(?:\.\d+)?b(?![a-z\d])"
_VERSION = re.compile(r"(?<![a-z\d])v\d+(?:\.\d+)*(?![a-z\d])")
_NUMBERS = re.compile(
    rf"({_IDENTITY}[-_=]?{_NUMBER}|{_MODEL_SIZE})|"
    rf"(?<==)-?(?:{_NUMBER}|nan|inf)|{_NUMBER}|(?<![a-z])nan(?![a-z])"
)
_STEP = re.compile(r"(?<![a-z])(?:steps?|iter|iteration|it|updates?)[-_=]?(\d{1,18})(k?)(?![a-z])")
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)[-_=]?(\d{1,18})")
_PROGRESS_WORD = r"(?:checkpoint|ckpt|chkpt|snapshot|(?:global_?)?steps?|epoch|iter(?:ation)?)"
_PROGRESS = re.compile(rf"(?<![a-z]){_PROGRESS_WORD}[-_=]?\d+|^\d+$")
_ALIAS = re.compile(r"(?<![a-z])(?:(last|latest|final)|best|recovery)(?![a-z])")


def stem(name: str) -> str:
    return _SUFFIX.sub("", name) or name


def template(name: str) -> str:
    """`name` with its changing numbers blanked, the same for each checkpoint of a series."""
    unversioned = re.sub(r"-v\d+$", "", stem(name).lower())  # Lightning, on a name clash
    return _NUMBERS.sub(lambda match: match[1] or "#", _VERSION.sub("v#", unversioned))


def identity(name: str) -> list[str]:
    """The seeds, ranks and the like in a name."""
    return re.findall(rf"{_IDENTITY}[-_=]?{_NUMBER}|{_MODEL_SIZE}", template(name))


def shows_progress(name: str) -> bool:
    return bool(_PROGRESS.search(stem(name).lower()))


def is_version(name: str) -> bool:
    """`v2` and the like: a release, and no point of a training run."""
    return bool(_VERSION.search(stem(name).lower())) and not shows_progress(name)


def is_in_version(path: Path) -> bool:
    return is_version(path.name) or (is_version(path.parent.name) and not is_numbered(path.name))


def is_numbered(name: str) -> bool:
    """Whether it has a number that changes within a run, which a version's does not."""
    return "#" in template(_VERSION.sub("", name.lower()))


def is_alias(name: str) -> bool:
    """`best`, `last` and the like: a copy of some point of a series, under a name of its own."""
    return bool(_ALIAS.search(name.lower()))


def is_final(name: str) -> bool:
    return any(match[1] for match in _ALIAS.finditer(name.lower()))


def step_in(path: Path) -> int | None:
    for name in (path.name.lower(), path.parent.name.lower()):
        if match := _STEP.search(name):
            return int(match[1]) * (1000 if match[2] else 1)
        if match := re.fullmatch(r"checkpoint-(\d{1,18})", name):  # HF Trainer
            return int(match[1])
    return None


def order(path: Path) -> tuple[object, ...]:
    """A sort key: the epoch and step that a name spells out, then its numbers as numbers."""
    epoch = _EPOCH.search(path.name.lower())
    words = re.split(r"(\d+)", str(path.with_name(stem(path.name))) if path.name else "")
    natural = [int(word) if position % 2 else word for position, word in enumerate(words)]
    return int(epoch[1]) if epoch else -1, step_in(path) or 0, natural, path.name


def series_key(path: Path) -> tuple[Path, str]:
    """The folder and name pattern that the checkpoints of one series share."""
    pattern = template(path.name)
    is_one_of_many = shows_progress(path.name) or is_version(path.name)
    if path.suffix.lower() in EXPORT_SUFFIXES and not is_one_of_many:
        # Its numbers are a precision's, as in Q4_0 and Q8_0.
        pattern = path.name.lower()
    is_in_series = shows_progress(path.parent.name) or is_version(path.parent.name)
    if "#" not in pattern and is_in_series and not is_alias(path.name):
        return path.parent.parent, f"{template(path.parent.name)}/{pattern}"
    return path.parent, pattern
