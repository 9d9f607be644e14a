"""NumPy's `.npy`, and `.npz`, which is a zip of them."""

import io
import warnings
from tokenize import TokenError

from numpy.lib import format as npy

from nanhunt.checkpoints import inert_pickle
from nanhunt.checkpoints.archive import Archive, random_access
from nanhunt.checkpoints.contents import COUNTER_KEYS, Contents, joined
from nanhunt.checkpoints.object_graph import collect
from nanhunt.checkpoints.pickled_tensors import NotRead, numpy_tensor, reversed_axes
from nanhunt.tensors.sources import Damaged, Source, read_range, window

MAGIC = b"\x93NUMPY"


def read_npy(source: Source, name: str, contents: Contents) -> None:
    length = int.from_bytes(read_range(source, 8, 2), "little")
    header = io.BytesIO(read_range(source, 0, min(source.size, 12 + length)))
    try:
        with warnings.catch_warnings(action="ignore"):
            is_first_version = npy.read_magic(header) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, fortran, dtype = read(header)
    except (SyntaxError, ValueError, TypeError, TokenError, MemoryError, RecursionError):
        raise Damaged("has an invalid array header") from None
    start, descriptor = header.tell(), None if dtype.fields else dtype.str
    if descriptor == "|O":
        collect(inert_pickle.load(random_access(source), start)[0], name, contents)
        return
    try:
        axes = reversed_axes(shape) if fortran else None
        tensor = numpy_tensor(descriptor, shape, axes, source, start, source.size - start)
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
