"""The formats that nanhunt reads: how each is named, how it is recognised, and its reader."""

import re
from collections.abc import Callable
from typing import NamedTuple

from nanhunt.checkpoints import hdf5_file, inert_pickle, numpy_file, torch_file
from nanhunt.checkpoints.contents import Contents
from nanhunt.checkpoints.gguf_file import read_gguf
from nanhunt.checkpoints.object_graph import collect
from nanhunt.checkpoints.onnx_file import read_onnx
from nanhunt.checkpoints.safetensors_file import read_safetensors
from nanhunt.checkpoints.zip_file import NotACheckpoint, read_zip
from nanhunt.tensors.sources import Damaged, Source, Unreadable, read_range


class Format(NamedTuple):
    name: str
    # A file that ends in one of these is a checkpoint, even when its content is past recognition.
    suffixes: tuple[str, ...]
    # A pattern for its first bytes, by which it is read whatever its name.
    start: bytes
    read: Callable[[Source, str, Contents], None]
    # It was converted for another runtime, so it has names of its own and no training state.
    is_export: bool = False


def _read_legacy(source: Source, prefix: str, contents: Contents) -> None:
    collect(torch_file.load_legacy(source), prefix, contents)


def _read_pickle(source: Source, prefix: str, contents: Contents) -> None:
    collect(inert_pickle.load(source)[0], prefix, contents)


_PICKLE = rb"\x80[\x02-\x05]"
_ZIP_SUFFIXES = (".pt", ".pth", ".ptl", ".ckpt", ".pth.tar", ".pt.tar", ".npz", ".keras", ".distcp")
# The length that opens a safetensors file can look like any other format's start, so it is first.
SAFETENSORS = Format("safetensors", (".safetensors",), rb".{4}\0{4}\s*\{", read_safetensors)
PICKLE = Format("pickle", (), _PICKLE, _read_pickle)
# Protobuf has no mark of its own, so this one also needs its suffix.
ONNX = Format("ONNX", (".onnx",), rb"\x08", read_onnx, is_export=True)
FORMATS = (
    SAFETENSORS,
    Format("torch", _ZIP_SUFFIXES, rb"PK\x03\x04", read_zip),
    Format("torch", (), _PICKLE + b".{0,10}" + re.escape(torch_file.LEGACY_MAGIC), _read_legacy),
    Format("NumPy", (".npy",), re.escape(numpy_file.MAGIC), numpy_file.read_npy),
    Format("Keras", (".h5", ".hdf5"), re.escape(hdf5_file.MAGIC), hdf5_file.read_hdf5),
    Format("GGUF", (".gguf",), rb"GGUF", read_gguf, is_export=True),
    ONNX,
    PICKLE,
    # One whose length is damaged.
    SAFETENSORS._replace(suffixes=(), start=rb'.{8}\{"'),
)
SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)
EXPORT_SUFFIXES = tuple(suffix for each in FORMATS if each.is_export for suffix in each.suffixes)
# Checkpoints end in these too, and so do other files.
SHARED_SUFFIXES = (".bin", ".pkl", ".pickle", ".tar", ".weights")
*_others, _last = dict.fromkeys(each.name for each in FORMATS if each.suffixes)
FORMAT_NAMES = f"{', '.join(_others)} or {_last}"

_HINTS = {
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the file itself with: git lfs pull",
    b"\x1f\x8b": "is compressed with gzip. Decompress it first",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Decompress it first",
}


def sniff(source: Source) -> Format | None:
    lead = _lead(source)
    is_named_onnx = source.path is not None and source.path.suffix.lower() in ONNX.suffixes
    candidates = (each for each in FORMATS if each is not ONNX or is_named_onnx)
    return next((each for each in candidates if re.match(each.start, lead, re.DOTALL)), None)


def read_file(source: Source, prefix: str, contents: Contents) -> None:
    if (found := sniff(source)) is None:
        raise _unknown(source)
    found.read(source, prefix, contents)


def _lead(source: Source) -> bytes:
    return read_range(source, 0, min(source.size, 64))


def _unknown(source: Source) -> Unreadable:
    lead = _lead(source)
    if not lead.strip(b"\0"):
        return Damaged(f"{'begins with zeros' if lead else 'is empty'}: the save did not finish")
    for magic, hint in _HINTS.items():
        if lead.startswith(magic):
            return Unreadable(hint)
    return NotACheckpoint(f"is not a {FORMAT_NAMES} file, or its start is lost")
