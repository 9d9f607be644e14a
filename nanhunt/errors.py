"""The one error that users see, and the request to stop."""


class NanhuntError(Exception):
    """The job cannot be done. The message names the thing, the cause and the remedy."""


class Terminated(SystemExit):
    """SIGTERM or SIGHUP has come. Work that catches this reports what it knows by then."""
