"""One reader a format, each yielding lazy tensors; finding and ordering a series."""

from nanhunt.checkpoints.discovery import Checkpoint, find_checkpoints
from nanhunt.checkpoints.reading import raw_tensors
from nanhunt.tensors.lazy import RawTensor

__all__ = ["Checkpoint", "RawTensor", "find_checkpoints", "raw_tensors"]
