"""What the sandbox kept from the outside world, in words and as JSON."""

from nanhunt.model.codec import Json
from nanhunt.sandbox.refusals import Attempt, HeldBack
from nanhunt.units import count, listing

_MOST_NAMED = 3


def sentences(held: HeldBack) -> list[str]:
    parts = []
    if held.writes:
        parts.append(f"{count(held.writes, 'change')} to files")
    if held.requests:
        hosts = [host for host, _ in held.requests.most_common()]
        parts.append(f"{count(held.requests.total(), 'request')} ({listing(hosts, _MOST_NAMED)})")
    said = [f"The protection held back {' and '.join(parts)}."] if parts else []
    for attempt in Attempt:
        refusals = {r.target: n for r, n in held.refusals.most_common() if r.attempt == attempt}
        if refusals:
            amount = count(sum(refusals.values()), attempt)
            said.append(f"The script was refused {amount}: {listing(list(refusals), _MOST_NAMED)}.")
    return said


def document(held: HeldBack) -> Json:
    return {
        "writes": held.writes,
        "requests": held.requests.total(),
        "refused": [
            {"kind": refusal.attempt, "target": refusal.target, "count": times}
            for refusal, times in held.refusals.most_common()
        ],
    }
