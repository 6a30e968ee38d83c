"""An MP server's quotas go by the salt that it is sent, which under schema 2 is a tenant handle.

It gives a salt with no quota a limit of 0. Only its HTTP API shows quotas, and the connector is not
told that address, so it warns whether or not there are any.
"""

import logging

from keyengine.key import KeyChain, Keys

_logger = logging.getLogger("keyengine")


class QuotaNotice:
    """Warns once for an engine, when it first sends a handle."""

    def __init__(self) -> None:
        self._is_given = False

    def see(self, keys: KeyChain) -> None:
        if self._is_given or not isinstance(keys, Keys) or not keys.scope.tenant:
            return
        self._is_given = True
        _logger.warning(
            "the MP server is sent each cache_salt as a tenant handle, such as %s, so a quota that "
            "is set on the salt does not apply, and IsolatedLRU evicts all that a handle with no "
            "quota stores. If the server has quotas, set each on the handle that `keyengine "
            "tenant` prints. This is logged once, for all tenants",
            keys.scope.tenant,
        )
