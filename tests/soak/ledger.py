"""Holds identities and names to one for one."""

from typing import NamedTuple


class Findings(NamedTuple):
    wrong_hits: int  # a name that another identity had first
    needless_misses: int  # an identity that had another name first


class Ledger:
    def __init__(self):
        self._name_of = {}
        self._identity_of = {}
        self._met_again = set()

    @property
    def distinct(self):
        return len(self._name_of)

    @property
    def met_again(self):
        return len(self._met_again)

    def enter(self, identities, names):
        self._met_again.update(filter(self._name_of.__contains__, identities))
        first_identities = list(map(self._identity_of.setdefault, names, identities))
        first_names = list(map(self._name_of.setdefault, identities, names))
        return Findings(
            _differences(first_identities, identities), _differences(first_names, names)
        )


def _differences(first, now):
    return 0 if first == now else sum(a != b for a, b in zip(first, now, strict=True))
