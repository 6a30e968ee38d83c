"""Phase `dual` rests on `clean_for`, and the traffic that it serves can speak against that."""

import logging
from collections import Counter

from keyengine._util.repeats import is_worth_logging
from keyengine.errors import printable
from keyengine.legacy.phases import PhasePolicy
from keyengine.legacy.plan import Plan

_logger = logging.getLogger("keyengine")
# A config causes these, and they say nothing of what the fleet served.
_NO_EVIDENCE = (None, "lookahead", "media_16_bit", "separator")


class CleanForDoubts:
    def __init__(self, phase: PhasePolicy) -> None:
        self._is_vouched = phase.reads_legacy and phase.uses_schema_2
        self._counts: Counter[str | None] = Counter()

    def note(self, plan: Plan, request_id: str) -> None:
        lost = plan.no_legacy
        if not self._is_vouched or lost in _NO_EVIDENCE:
            return
        self._counts[lost] += 1
        if is_worth_logging(self._counts[lost]):
            _logger.warning(
                "request %s has identity that a legacy key loses (%s, %d so far), and "
                "legacy.clean_for declares that stock nodes served none such. If they did, phase "
                "'dual' serves that KV to others and stores it under schema 2: set phase 'native', "
                "and erase this namespace with `keyengine store erase`",
                printable(request_id),
                lost,
                self._counts[lost],
            )
