"""The checkpoints that are zip archives: those of torch, Keras, NumPy and stable-baselines3."""

from typing import Any

from nanhunt.checkpoints import hdf5_file, numpy_file, torch_file
from nanhunt.checkpoints.archive import Archive, random_access
from nanhunt.checkpoints.contents import Contents, joined
from nanhunt.checkpoints.object_graph import collect
from nanhunt.tensors.sources import Damaged, Source, Unreadable, read_range, window

_STABLE_BASELINES = "_stable_baselines3_version"


class NotACheckpoint(Unreadable):
    pass


def read_zip(source: Source, prefix: str, contents: Contents) -> None:
    archive = Archive(source)
    contents.archives.append(archive.checksums())
    keras = [name for name in archive.members if name.endswith((".h5", ".weights.npz"))]
    if top := torch_file.top_folder(archive):
        collect(torch_file.load_zip(archive, top), prefix, contents)
        if f"{top}constants.pkl" in archive.members:
            before, constants = (
                len(contents.tensors),
                torch_file.load_zip(archive, top, "constants"),
            )
            collect(constants, joined(prefix, "constants"), contents)
            contents.constants.update(tensor.name for tensor in contents.tensors[before:])
    elif keras:
        for name in keras:
            inner = random_access(window(*archive.locate(name)))
            if name.endswith(".h5"):
                hdf5_file.read_hdf5(inner, prefix, contents)
            else:
                numpy_file.read_npz(Archive(inner), prefix, contents)
    elif _STABLE_BASELINES in archive.members:
        for name in sorted(name for name in archive.members if name.endswith(".pth")):
            inner = random_access(window(*archive.locate(name)))
            collect(_load_torch(inner), joined(prefix, name.removesuffix(".pth")), contents)
    elif any(name.endswith(".npy") for name in archive.members):
        numpy_file.read_npz(archive, prefix, contents)
    elif any(name.endswith((".pt", ".pth", ".ckpt", ".safetensors")) for name in archive.members):
        raise Unreadable("is a zip archive of checkpoints. Unzip it first")
    else:
        raise NotACheckpoint("is a zip archive, and not one that torch, NumPy or Keras wrote")


def _load_torch(source: Source) -> Any:
    if read_range(source, 0, 2) != b"PK":
        return torch_file.load_legacy(source)
    if not (top := torch_file.top_folder(archive := Archive(source))):
        raise Damaged("is corrupt: a .pth file in it is not one that torch wrote")
    return torch_file.load_zip(archive, top)
