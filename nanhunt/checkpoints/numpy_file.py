"""NumPy's `.npy`, and `.npz`, which is a zip of them."""

import ast
import warnings

from nanhunt.checkpoints import inert_pickle, limits
from nanhunt.checkpoints.archive import Archive, random_access
from nanhunt.checkpoints.contents import COUNTER_KEYS, Contents, joined
from nanhunt.checkpoints.object_graph import collect
from nanhunt.checkpoints.pickled_tensors import NotRead, numpy_tensor
from nanhunt.tensors.sources import Damaged, Source, read_range, window

MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 2**16


def read_npy(source: Source, name: str, contents: Contents) -> None:
    lead = read_range(source, 0, 12)
    if not lead.startswith(MAGIC):
        raise Damaged(f"holds an invalid array {name}")
    start = 10 if lead[6] == 1 else 12
    length = int.from_bytes(lead[8:start], "little")
    limits.check(length, _HEADER_BYTES, "bytes of array header")
    text = read_range(source, start, length).decode(errors="replace")
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(text.strip())
        descriptor, shape, fortran = header["descr"], header["shape"], header["fortran_order"]
    except (SyntaxError, ValueError, TypeError, KeyError, MemoryError, RecursionError):
        raise Damaged("has an invalid array header") from None
    start += length
    if descriptor == "|O":
        collect(inert_pickle.load(random_access(source), start)[0], name, contents)
        return
    try:
        tensor = numpy_tensor(descriptor, shape, bool(fortran), source, start, source.size - start)
    except NotRead as reason:
        contents.leave(name or "tensor", str(reason))
        return
    if tensor:
        tensor.name = name or "tensor"
        contents.add(tensor)
        if name in COUNTER_KEYS and tensor.elements == 1:
            contents.count(name, next(tensor.values())[0].item())


def read_npz(archive: Archive, prefix: str, contents: Contents) -> None:
    for member in archive.members:
        if member.endswith(".npy"):
            name = joined(prefix, member.removesuffix(".npy"))
            read_npy(window(*archive.locate(member)), name, contents)
