"""Which of the script's own checkpoints to resume from."""

import os
from pathlib import Path

from nanhunt.replay.diagnosis import Diagnosis
from nanhunt.runs.frames import Document


def latest_checkpoint(found: Diagnosis, batch: int) -> Path | None:
    """The script's latest save from before `batch` that is still on disk as it was written."""
    manifest = found.run.manifest
    if manifest["protected"]:
        return Path(manifest["resumed_from"]) if manifest.get("resumed_from") else None
    saves = (save for track in found.tracks for save in track.saves)
    intact = [save for save in saves if save["batch"] <= batch and _is_unchanged(save)]
    if not intact:
        return None
    newest = max(save["batch"] for save in intact)
    paths = {save["path"] for save in intact if save["batch"] == newest}
    others = {os.path.dirname(save["path"]) for save in intact if save["batch"] != newest}
    folder = os.path.commonpath(paths)
    own_folder = len(paths) > 1 and folder not in (*others, manifest["directory"])
    return Path(folder if own_folder else max(paths, key=os.path.getsize))


def _is_unchanged(save: Document) -> bool:
    try:
        return bool(os.stat(save["path"]).st_mtime_ns == save["modified"])
    except OSError:
        return False
