"""`torch.distributed.checkpoint` folders: shards are put together into whole tensors."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanhunt.checkpoints import inert_pickle, limits, torch_file
from nanhunt.checkpoints.archive import Archive
from nanhunt.checkpoints.contents import COUNTER_KEYS, Contents, Problem, joined
from nanhunt.checkpoints.formats import SAFETENSORS, read_file, sniff
from nanhunt.checkpoints.inert_pickle import Instance
from nanhunt.checkpoints.locations import Url, source_of
from nanhunt.checkpoints.object_graph import collect, note_group, note_loss_scale, number
from nanhunt.tensors.lazy import RawTensor, Shape, Strided, Tile, Tiled
from nanhunt.tensors.sources import Damaged, Source, Unreadable, memory_source, window
from nanhunt.tensors.workers import in_requests

_MEGATRON_ALIGNMENT = 64
_GROUP = re.compile(r"((?P<optimizer>.*)\.)?param_groups\.(?P<label>.+)")


def read_distributed(metadata_files: list[Path], prefix: str, contents: Contents) -> None:
    """`metadata_files` is the folder's `.metadata`, or one such file a rank."""
    folder = _Folder(metadata_files[0].parent, contents)
    entries: dict[str, Instance] = {}
    places: dict[str, dict[Shape, dict[str, Any]]] = {}
    try:
        for path in metadata_files:
            fields = inert_pickle.load(source_of(path))[0].fields
            entries |= fields["state_dict_metadata"]
            for index, place in fields["storage_data"].items():
                offset = index.fields.get("offset")
                places.setdefault(index.fields["fqn"], {})[_size(offset)] = place.fields
        limits.check(len(entries), limits.TENSORS, "tensors")
        values = {}
        tensors = (key for key, entry in entries.items() if "size" in entry.fields)
        folder.open_ahead([place for key in tensors for place in places.get(key, {}).values()])
        for key, entry in entries.items():
            name = joined(prefix, key[: limits.NAME_CHARACTERS + 1])
            try:
                if "size" in entry.fields:
                    shape = _size(entry.fields["size"])
                    contents.add(folder.tensor(key, name, shape, places.get(key, {})))
                else:
                    for place in places.get(key, {}).values():
                        values[name] = folder.value(name, place)
            except Unreadable as error:
                kind: Any = "damage" if isinstance(error, Damaged) else "unreadable"
                contents.problems.append(Problem(kind, str(error), name))
        _note_values(values, contents)
    except (LookupError, ValueError, TypeError, AttributeError):
        raise Damaged("is corrupt: it does not describe a distributed checkpoint") from None
    # Several ranks each write some of the tensors, and the list then follows the ranks.
    files = {place.get("relative_path") for each in places.values() for place in each.values()}
    if all(str(file).startswith("__0_") for file in files):
        contents.ordered.update(joined(prefix, key) for key in entries)


def _note_values(values: dict[str, Any], contents: Contents) -> None:
    """The writer flattens the state, so put each mapping together again, as torch.save has it."""
    mappings: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in values.items():
        holder, _, key = name.rpartition(".")
        mappings[holder][key] = value
        if key in COUNTER_KEYS and "optim" not in holder and holder.count(".") < 2:
            contents.count(key, number(value))
    for holder, mapping in mappings.items():
        note_loss_scale(mapping, holder, contents)
        if group := _GROUP.fullmatch(holder):
            # A fully flattened optimizer has a group for each parameter, under its name.
            mapping.setdefault("params", [group["label"]])
            note_group(mapping, group["optimizer"] or "", group["label"], contents)


def _size(value: Any) -> Shape:
    return limits.whole_numbers(value.args[0] if isinstance(value, Instance) else value or ())


def _is_megatron_padding(key: str, start: Shape, shape: Shape) -> bool:
    """Its distributed optimizer aligns each parameter, and saves the gaps uninitialised."""
    if "optimizer.distributed.dp_group_idx_" not in key or len(shape) != 1:
        return False
    return shape[0] == -start[0] % _MEGATRON_ALIGNMENT


def _opened(source: Source) -> Contents:
    inner = Contents()
    read_file(source, "", inner)
    return inner


class _Folder:
    def __init__(self, path: Path, contents: Contents) -> None:
        self._path, self._contents = path, contents
        self._files: dict[str, Source] = {}
        self._safetensors: dict[str, dict[str, RawTensor]] = {}
        self._opened: dict[int, Contents] = {}  # by the identity of a shard's place

    def open_ahead(self, shards: list[dict[str, Any]]) -> None:
        """Each shard has a header of its own, which at a URL is a round trip or two away."""
        if not isinstance(self._path, Url):
            return
        zipped = [place for place in shards if place["relative_path"].endswith(".distcp")]

        def attempt(place: dict[str, Any]) -> None:
            with suppress(Unreadable):  # it comes up again in its turn
                self._opened[id(place)] = _opened(self._range(place))

        for _ in in_requests(attempt, zipped):
            pass

    def tensor(
        self, key: str, name: str, shape: Shape, places: dict[Shape, dict[str, Any]]
    ) -> RawTensor:
        shards = {start: self._shard(key, place) for start, place in places.items()}
        if not shards:
            raise Damaged("has no shards")
        first = next(iter(shards.values()))
        if len(shards) == 1 and first.shape == shape:
            return RawTensor(name, first.dtype, shape, first.data)
        tiles = []
        for start, shard in shards.items():
            ends = zip(start, shard.shape, shape, strict=True)
            if shard.dtype is not first.dtype or any(at + n > whole for at, n, whole in ends):
                raise Damaged("has a shard that does not fit it")
            assert isinstance(shard.data, Strided)
            data = shard.data
            if _is_megatron_padding(key, start, shard.shape):
                data = Strided(memory_source(bytes(shard.elements * shard.dtype.itemsize)), 0)
            tiles.append(Tile(start, shard.shape, data))
        if sum(shard.elements for shard in shards.values()) < math.prod(shape):
            raise Damaged("is missing a shard")
        return RawTensor(name, first.dtype, shape, Tiled(tuple(tiles)))

    def value(self, name: str, place: dict[str, Any]) -> Any:
        """Anything but a tensor is a small torch file of its own, and may hold tensors."""
        archive = Archive(self._range(place))
        root = torch_file.load_zip(archive, torch_file.top_folder(archive) or "")
        counters = dict(self._contents.counters)
        collect(root, name, self._contents)
        self._contents.counters = counters
        return root

    def _shard(self, key: str, place: dict[str, Any]) -> RawTensor:
        if opened := self._opened.pop(id(place), None):
            return self._taken(opened)[0]
        file = place["relative_path"]
        if file in self._safetensors or sniff(self._file(file)) is SAFETENSORS:
            if file not in self._safetensors:
                tensors = self._taken(_opened(self._file(file)))
                self._safetensors[file] = {tensor.name: tensor for tensor in tensors}
            return self._safetensors[file][key]
        return self._taken(_opened(self._range(place)))[0]

    def _taken(self, inner: Contents) -> list[RawTensor]:
        self._contents.archives += inner.archives
        if not inner.tensors:
            raise Unreadable("has a shard whose values cannot be read")
        return inner.tensors

    def _range(self, place: dict[str, Any]) -> Source:
        if place.get("transform_descriptors"):
            raise Unreadable("was saved through a stream transform, which nanhunt does not undo")
        start, length = limits.whole_numbers([place["offset"], place["length"]], "place")
        source = self._file(place["relative_path"])
        if start + length > source.size:
            raise Damaged(f"lies past the end of {place['relative_path']}, which is truncated")
        return window(source, start, length)

    def _file(self, name: str) -> Source:
        if name not in self._files:
            path = self._path / name
            if Path(name).name != name or not path.is_file():
                raise Damaged(f"is missing its shard {name}")
            self._files.setdefault(name, source_of(path))  # threads must agree on one
        return self._files[name]
