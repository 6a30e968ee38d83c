"""What the migration commands report. With --json they print these as they are."""

from msgspec import Struct, field

from keyengine.stores.inventory import Holding, Tally
from keyengine.stores.state import StepState

# Why an entry stays a miss.
REASONS = {
    "ambiguous_writer": "ambiguous writer: requests of different identity share it",
    "ambiguous_ancestor": "ambiguous ancestor: it follows a chunk that may be a wrong hit",
    "bypassed_writer": "a request that bypassed would have shared it on a stock node",
    "media_16_bit": "16-bit media: its key holds too little of the media id",
    "media_unsubstituted": "unsubstituted media: its key holds nothing of the media",
    "media_uuid": "its media id was a client's uuid or a counter",
    "overlapping_media": "overlapping media: its key lost part of an item",
    "no_schema_2_key": "a request that addresses it has no schema 2 key",
    "not_vouched": "not vouched for by legacy.clean_for or --trust-log",
    "newer_than_log": "written after the log ends",
    "older_than_log": "it, or a chunk before it, is older than every logged request for it",
    "log_gap": "it, or a chunk before it, may be of a time that no file of the log covers",
    "unknown_writer": "a request that the log lacks may have written it, or a chunk before it",
    "erased": "its tenant was erased",
    "empty": "empty, so it holds no KV",
    "not_in_log": "not in the log",
    "other_deployment": "of another model, dtype, world size or LMCache path",
    "evicted": "evicted or rewritten during the run",
}


class Report(Struct):
    """What `plan` would do, or what `apply` did."""

    applied: bool
    scripts: list[str] = []
    requests: int = 0
    promoted: Tally = field(default_factory=Tally)
    already_promoted: Tally = field(default_factory=Tally)
    skipped: dict[str, Tally] = {}
    withdrawn: int = 0  # earlier promotions that the logs contradict
    notes: list[str] = []
    unreadable_lines: int = 0
    log_errors: list[str] = []  # the first few
    undated: int = 0  # entries taken on the log's word, with no proof that they fall in its time
    is_namespace_checked: bool = False  # whether the log names the nodes' namespace
    lacking_bytes: int = 0  # the room that the store lacks, so that `apply` refuses

    def skip(self, reason: str, size: int) -> None:
        if reason not in self.skipped:
            self.skipped[reason] = Tally()
        self.skipped[reason].add(size)


class Status(Struct):
    """A store's schema, the steps that were applied or are pending, and what it holds."""

    namespace: str
    phase: str
    target: str
    clean_for_matches: bool
    schema: int | None
    steps: list[StepState]
    pending: list[str]
    holdings: list[Holding]


class Verification(Struct):
    """How the promoted entries compare with their sources."""

    is_complete: bool
    equal: int = 0
    damaged: int = 0
    missing: int = 0  # while the source is still there, so `apply` would make it again
    not_comparable: int = 0  # the source has since been evicted, rewritten or pruned
    examples: list[str] = []  # of damaged entries
    erased: int = 0  # gone with their tenant

    @property
    def passed(self) -> bool:
        return self.is_complete and not self.damaged and not self.missing


class Rollback(Struct):
    """The promoted entries that a rollback removed, and those that it kept."""

    removed: Tally = field(default_factory=Tally)
    kept: Tally = field(default_factory=Tally)  # a live node has since written them itself
