"""What can go wrong between a client and a server, besides a refused request."""

from keyengine.errors import ConfigError, KeyEngineError


class MismatchError(ConfigError):
    """The two sides disagree on a version, the namespace or a setting, so no answer would hold."""

    reason = "settings_mismatch"


class ProtocolError(KeyEngineError):
    """A message is malformed, or has a field that its reader does not know."""

    reason = "malformed"


class UnavailableError(KeyEngineError):
    """No answer now: the server is down, slow or busy, or its store is. A later call may work."""

    reason = "unreachable"
