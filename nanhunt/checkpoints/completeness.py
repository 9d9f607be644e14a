"""Signs that a checkpoint folder lacks a shard, or that its save never finished."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanhunt.checkpoints import limits, names
from nanhunt.checkpoints.contents import Contents, Problem
from nanhunt.checkpoints.discovery import (
    DISTRIBUTED,
    INDEX,
    MODEL,
    SHARD,
    Checkpoint,
    indexes_beside,
    shards_beside,
)
from nanhunt.checkpoints.locations import entries, is_present, source_of
from nanhunt.tensors.sources import Damaged, Unreadable, read_range

_RANK_SHARD = re.compile(r"^shard-\d+-")
_RANK = re.compile(r"(zero_pp_rank_|mp_rank_)(\d{1,6})")


def read_json(path: Path) -> dict[str, Any]:
    source = source_of(path)
    limits.check(source.size, limits.HEADER_BYTES, "bytes of JSON")
    text = read_range(source, 0, source.size)
    limits.check_json(text)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        where = f", at line {error.lineno:,}" if isinstance(error, json.JSONDecodeError) else ""
        raise Damaged(f"is truncated or is not valid JSON{where}") from None
    if not isinstance(document, dict):
        raise Damaged("is not a JSON object")
    return document


def missing_parts(
    checkpoint: Checkpoint, contents: Contents, held: dict[Path, set[str]]
) -> Iterator[Problem]:
    """`held` has the names of the tensors in each file that could be read."""
    present, folder = set(checkpoint.files), checkpoint.path
    reported: set[Path] = set()
    for index in (file for file in checkpoint.files if INDEX.fullmatch(file.name)):
        yield from _against_index(index, held, reported)
    expected = {path for file in checkpoint.files for path in _other_ranks(file, folder, contents)}
    expected |= set(_numbered_shards(present))
    for path in sorted(expected - present - reported):
        yield Problem("damage", f"the shard {path.relative_to(folder)} is missing")
    for parent in sorted({file.parent for file in present if file.suffix == ".distcp"}):
        if not any(file.parent == parent and file.name.endswith(".metadata") for file in present):
            yield Problem("damage", "the save did not finish: .metadata is missing")
    yield from unfinished(checkpoint)


def missing_beside(shard: Path, tensors: set[str]) -> Iterator[Problem]:
    """For a shard that was named by itself, and holds these tensors."""
    present, reported = set(shards_beside(shard)), set[Path]()
    for index in indexes_beside(shard):
        yield from _against_index(index, {shard: tensors}, reported, only_if_listed=True)
    for path in sorted(set(_numbered_shards(present)) - present - reported):
        yield Problem("damage", f"the shard {path.name} is missing")


def _against_index(
    index: Path, held: dict[Path, set[str]], reported: set[Path], *, only_if_listed: bool = False
) -> Iterator[Problem]:
    try:
        weight_map = read_json(index).get("weight_map")
    except (Unreadable, OSError) as error:
        yield Problem("damage", f"{index.name} {error}")
        return
    by_shard: dict[str, list[str]] = {}
    for tensor, shards in weight_map.items() if isinstance(weight_map, dict) else ():
        for shard in shards if isinstance(shards, list) else [shards]:
            by_shard.setdefault(str(shard), []).append(tensor)
    # A download often has the index of another format, and none of that format's shards.
    if not any(index.parent / shard in held for shard in by_shard) and any(held.values()):
        if only_if_listed:
            return
        suffixes = {file.suffix for file in held if MODEL.fullmatch(names.stem(file.name))}
        if suffixes - {Path(shard).suffix for shard in by_shard}:
            return
    for shard, tensors in by_shard.items():
        path = index.parent / shard
        if path in held and not index.name.endswith(".weights.json"):
            for tensor in sorted(set(tensors) - held[path]):
                yield Problem("damage", f"is in {index.name} but not in {shard}", tensor)
        elif path not in held and not is_present(path):
            reported.add(path)
            more = f" and {len(tensors) - 1:,} more" if len(tensors) > 1 else ""
            yield Problem("damage", f"the shard {shard} is missing, with {tensors[0]}{more}")


def _other_ranks(file: Path, folder: Path, contents: Contents) -> Iterator[Path]:
    """The files of other ranks whose existence this one's name implies."""
    relative = str(file.relative_to(folder))
    for rank in _RANK.finditer(relative):
        wanted = {int(rank[2]) - 1}
        if rank[1] == "zero_pp_rank_" and "optim_states" in file.name and int(rank[2]) == 0:
            wanted |= set(range(min(contents.data_parallel_ranks, 100_000)))
        for number in wanted - {-1}:
            digits = str(number).zfill(2 if rank[1] == "mp_rank_" else 1)
            yield folder / f"{relative[: rank.start(2)]}{digits}{relative[rank.end(2) :]}"


def _numbered_shards(files: set[Path]) -> Iterator[Path]:
    sets: dict[tuple[Path, str, int, str, str], int] = {}
    # torch's Hugging Face writer has a file for each rank and number, if that rank holds any of it.
    by_ranks = {
        f.with_name(_RANK_SHARD.sub("", f.name)) for f in files if _RANK_SHARD.match(f.name)
    }
    for file in {f for f in files if not _RANK_SHARD.match(f.name)} | by_ranks:
        if shard := SHARD.fullmatch(file.name):
            key = file.parent, shard[1], len(shard[2]), shard[3], shard[4]
            sets[key] = min(sets.get(key, 1), int(shard[2]))  # some writers count from 0
    for (folder, start, digits, total, suffix), first in sets.items():
        for number in range(first, first + min(int(total), 10_000)):
            if (path := folder / f"{start}-{number:0{digits}}-of-{total}{suffix}") not in by_ranks:
                yield path


def unfinished(checkpoint: Checkpoint) -> Iterator[Problem]:
    folder, files = checkpoint.path, [file.name for file in checkpoint.files]
    if not files:
        yield Problem("damage", "the save did not finish: the folder holds no tensors")
        return
    by_trainer = re.fullmatch(r"(tmp-)?checkpoint-\d+", folder.absolute().name) and (
        "training_args.bin" in files or (folder / "config.json").exists()
    )
    if not by_trainer:
        return
    if not (folder / "trainer_state.json").exists():
        # Scripts of their own also save models into folders so named, and write no state.
        if {"training_args.bin", "optimizer.pt"} <= set(files) or _others_have_state(folder):
            yield Problem("damage", "the save did not finish: trainer_state.json is missing")
    elif not any("model" in name or DISTRIBUTED.fullmatch(name) for name in files):
        yield Problem("damage", "the model's weights are missing from the folder")


def _others_have_state(folder: Path) -> bool:
    try:
        beside = entries(folder.absolute().parent)
    except OSError:
        return False
    saves = (path for path, _ in beside if path.name.startswith("checkpoint-"))
    return any(is_present(path / "trainer_state.json") for path in saves)
