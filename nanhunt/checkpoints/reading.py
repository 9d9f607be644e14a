"""Open every file of a checkpoint. One that cannot be read is noted, and the rest still are."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from nanhunt.checkpoints import limits, names
from nanhunt.checkpoints.completeness import missing_parts, read_json
from nanhunt.checkpoints.contents import Contents, Problem, WeightSet
from nanhunt.checkpoints.discovery import (
    CHECKPOINT_NAME,
    DISTRIBUTED,
    INDEX,
    MODEL,
    SHARD,
    Checkpoint,
    shard_set,
)
from nanhunt.checkpoints.distributed import read_distributed
from nanhunt.checkpoints.extras import MissingExtra
from nanhunt.checkpoints.formats import EXPORT_SUFFIXES, read_file
from nanhunt.checkpoints.locations import size_of, source_of
from nanhunt.checkpoints.zip_file import NotACheckpoint
from nanhunt.tensors.lazy import RawTensor
from nanhunt.tensors.sources import Damaged, Unreadable, read_range

_WEIGHTS = re.compile(rf"{MODEL.pattern}(\.(fp|bf|f)(16|32)(-\d+-of-\d+)?)?\.\w+")
# Their `step` counts micro-batches or a scheduler's own calls.
_NOT_PROGRESS = ("random_states", "rng_state", "scheduler", "sampler", "training_args")


def raw_tensors(checkpoint: Checkpoint) -> Iterator[RawTensor]:
    """The tensors that can be read; an audit says what is wrong with the others."""
    return iter(open_checkpoint(checkpoint).tensors)


def open_checkpoint(checkpoint: Checkpoint, *, verify: bool = False) -> Contents:
    """Reads headers only. With `verify`, the result also lists the checksums to be checked."""
    contents = Contents()
    if checkpoint.is_folder:
        _read_folder(checkpoint, contents, verify)
    else:
        lenient = checkpoint.guessed and checkpoint.path.suffix != ".bin"
        with _reading(contents, "the file", [checkpoint.path], verify, lenient):
            read_file(source_of(checkpoint.path), "", contents)
            _note_weights(checkpoint.path, "the file", "", 0, contents)
    _make_names_unique(contents.tensors)
    return contents


def _read_folder(checkpoint: Checkpoint, contents: Contents, verify: bool) -> None:
    folder = checkpoint.path
    if (state := folder / "trainer_state.json").is_file():
        # With a long log it can pass the limits, and then the folder's name gives the step.
        with _reading(contents, state.name, [], verify), suppress(limits.TooLarge):
            contents.count("global_step", read_json(state).get("global_step"))
    indexes: dict[Path, list[Path]] = {}
    for file in checkpoint.files:
        if file.name.endswith(".metadata"):
            indexes.setdefault(file.parent, []).append(file)
    for parent, metadata in indexes.items():
        shards = [file for file in checkpoint.files if file.parent == parent]
        with _reading(contents, str(metadata[0].relative_to(folder)), shards, verify):
            read_distributed(metadata, ".".join(parent.relative_to(folder).parts), contents)
    plain = [
        f
        for f in checkpoint.files
        if not (INDEX.fullmatch(f.name) or DISTRIBUTED.fullmatch(f.name))
    ]
    held: dict[Path, set[str]] = {}
    for file, prefix in _prefixes(folder, plain).items():
        before, counters = len(contents.tensors), dict(contents.counters)
        lenient = not CHECKPOINT_NAME.fullmatch(file.name)
        with _reading(contents, str(file.relative_to(folder)), [file], verify, lenient):
            read_file(source_of(file), prefix, contents)
            if file.parent == folder:
                _note_weights(file, file.name, prefix, before, contents)
            cut = len(prefix) + 1 if prefix else 0
            held[file] = {tensor.name[cut:] for tensor in contents.tensors[before:]}
            held[file] |= {p.tensor[cut:] for p in contents.problems if p.tensor}
        if file.name.startswith(_NOT_PROGRESS):
            contents.counters = counters
    contents.problems += missing_parts(checkpoint, contents, held)


def _note_weights(file: Path, subject: str, prefix: str, first: int, contents: Contents) -> None:
    """If a file is named as a model's weights: it must hold some, and they belong to one set."""
    if not _WEIGHTS.fullmatch(file.name) or file.name.lower().endswith(EXPORT_SUFFIXES):
        return
    own = range(first, len(contents.tensors))
    contents.weight_sets |= dict.fromkeys(own, WeightSet(shard_set(file.name), prefix))
    if not (own or contents.problems):
        contents.problems.append(Problem("empty", f"{subject} holds no tensors"))


def _prefixes(folder: Path, files: list[Path]) -> dict[Path, str]:
    """The model's tensors keep their bare names, so that sharding does not change its hash."""

    def family(file: Path) -> tuple[str, str]:
        shard = SHARD.fullmatch(file.name)
        return shard[1] if shard else names.stem(file.name), file.suffix

    top = [file for file in files if file.parent == folder]
    models = [file for file in top if MODEL.fullmatch(names.stem(file.name))]
    models = models or [
        file for file in top if SHARD.fullmatch(file.name) or _is_sole_model(file, files)
    ]
    main = min(map(family, models), key=lambda one: (one[1] != ".safetensors", one), default=None)
    prefixes = {}
    for file in sorted(files, key=lambda file: (family(file) != main, names.order(file))):
        # DeepSpeed's folder carries the step, which must not rename the tensors in it.
        parents = [p for p in file.relative_to(folder).parts[:-1] if not names.shows_progress(p)]
        bare = file.parent == folder and family(file) == main
        prefixes[file] = "" if bare else ".".join([*parents, family(file)[0]])
    return prefixes


def _is_sole_model(file: Path, files: list[Path]) -> bool:
    return files == [file] and "optim" not in file.name and "rank" not in file.name


@contextmanager
def _reading(
    contents: Contents, subject: str, files: list[Path], verify: bool, lenient: bool = False
) -> Iterator[None]:
    before = len(contents.tensors)
    try:
        yield
        _check_expansion(contents.tensors[before:], [*files, *contents.external_files])
        for archive in contents.archives if verify else ():
            contents.checksums += (checksum._replace(subject=subject) for checksum in archive)
    except (Unreadable, OSError) as error:
        del contents.tensors[before:]
        if isinstance(error, OSError):
            cause = f"cannot be opened: {error.strerror or error}"
            contents.problems.append(Problem("unreadable", f"{subject} {cause}"))
        elif isinstance(error, MissingExtra):
            contents.problems.append(Problem("unreadable", f"{subject} {error}"))
        elif isinstance(error, Damaged) and not (lenient and _may_be_joblib(files)):
            contents.problems.append(Problem("damage", f"{subject} {error}"))
        elif not (lenient and isinstance(error, NotACheckpoint)):
            kind: Literal["unread", "unreadable"] = "unread" if lenient else "unreadable"
            contents.problems.append(Problem(kind, f"{subject} {error}"))
    contents.archives.clear()


def _may_be_joblib(files: list[Path]) -> bool:
    """joblib writes raw arrays into its pickles, which then look corrupt to anything else."""
    with suppress(OSError, Unreadable):
        source = source_of(files[0])
        return b"joblib" in read_range(source, 0, min(source.size, 2**16))
    return False


def _check_expansion(tensors: list[RawTensor], files: list[Path]) -> None:
    stored = sum(map(size_of, files))
    if sum(tensor.nbytes for tensor in tensors) > stored:
        distinct = {tensor.identity: tensor.nbytes for tensor in tensors}
        limits.check_expansion(sum(distinct.values()), stored)


def _make_names_unique(tensors: list[RawTensor]) -> None:
    """`{"a.b": x, "a": {"b": y}}` gives two tensors one name."""
    seen: Counter[str] = Counter()
    for tensor in tensors:
        name = tensor.name
        while tensor.name in seen:
            seen[name] += 1
            tensor.name = f"{name}#{seen[name]}"
        seen[tensor.name] = 1
