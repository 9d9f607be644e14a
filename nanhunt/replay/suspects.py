"""Of a run's training processes, the one to look at."""

import math

from nanhunt.runs.run import Run
from nanhunt.runs.track import Track
from nanhunt.timeline.harm import Harm, assess

_GRAVITY = {"non_finite": 0, "diverged": 1, "healthy": 2}


def choose_tracks(run: Run) -> tuple[list[Track], Harm]:
    """The worst track, followed by the other ranks of its job."""
    harms = {track: assess(track.rows) for track in run.tracks}

    def suspicion(track: Track) -> tuple[int, float, float]:
        harm = harms[track]
        if harm.onset is None:
            return (_GRAVITY[harm.verdict], -track.process["started"], 0)
        # Ranks share their gradients, but each has its own loss.
        loss = track.rows[harm.onset]["loss"]
        size = abs(loss) if loss is not None and math.isfinite(loss) else math.inf
        return (_GRAVITY[harm.verdict], harm.onset, -size)

    lead = min(run.tracks, key=suspicion)
    if lead.process["rank"] is None:
        return [lead], harms[lead]
    others = [
        track for track in run.tracks if track.process["rank"] not in (None, lead.process["rank"])
    ]
    nearest_last = sorted(
        others, key=lambda t: -abs(t.process["started"] - lead.process["started"])
    )
    ranks = {track.process["rank"]: track for track in nearest_last}
    return [lead, *(ranks[rank] for rank in sorted(ranks))], harms[lead]
