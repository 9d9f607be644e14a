"""The one error that users see."""


class NanhuntError(Exception):
    """The job cannot be done. The message names the thing, the cause and the remedy."""
