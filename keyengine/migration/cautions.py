"""The warnings of the commands. Each names a way to a wrong hit or to a lost cache."""

from collections.abc import Iterator

from keyengine.key import SCHEMA
from keyengine.logs.gaps import CAUSES
from keyengine.migration.case import Case
from keyengine.migration.reading import Reading
from keyengine.migration.reports import Report
from keyengine.stores.base import Room
from keyengine.stores.inventory import Holding, Tally


def of_the_log(reading: Reading, *, trust_log: bool) -> Iterator[str]:
    effect = (
        "No entry that they may have written is promoted on the log's word."
        if trust_log
        else "The log cannot show whether legacy.clean_for is true of them."
    )
    for cause, count in sorted(reading.gaps.items()):
        words = CAUSES.get(cause, cause)
        if cause == "unclosed" and trust_log:
            yield (
                f"WARNING: the logs of {count:,} node(s) have no end: {words}. They lack the "
                "requests that were under way, and all later ones. Where the store knows no times "
                "of writing, --trust-log is true only if those nodes write no legacy entry."
            )
        elif cause != "unclosed" and (trust_log or cause != "earlier"):
            yield f"WARNING: in {count:,} place(s) the log lacks requests: {words}. {effect}"
    if first := reading.first_unknown_writer:
        yield (
            f"WARNING: the tokens of {reading.unknown_writers:,} request(s) are unknown; the first "
            f"is {first.where}: {str(first.unknown_writer)[:400]}. {effect}"
        )


def of_the_case(case: Case, report: Report, *, is_clean: bool) -> Iterator[str]:
    if is_clean and case.testimony.recalls_bypassed:
        yield (
            "WARNING: an earlier log showed requests whose identity a legacy key loses. If stock "
            "nodes served such requests too, legacy.clean_for is untrue, and any entry that it "
            "vouches for may be a wrong hit."
        )
    if case.undated_contested:
        yield (
            f"WARNING: requests that bypassed the cache address {case.undated_contested:,} entries "
            "that only --trust-log vouches for, and whose age is unknown. If a stock node served "
            "such a request outside the log, they are wrong hits."
        )
    if left := report.skipped.get("bypassed_writer"):
        yield (
            f"WARNING: requests that bypassed the cache address {left.entries:,} of its entries. A "
            "stock node would have let them write there, so those entries are not promoted."
        )
    if case.is_older_than_log:
        yield (
            "WARNING: some entries were written before this log shows a request for them, so "
            "it lacks older traffic, a file or a node. They are not promoted on the log's word, "
            "nor is any chunk after them. One that was evicted cannot be seen, and a later chunk "
            "may have been computed on top of it. Give all logs, or vouch with legacy.clean_for."
        )
    if case.unshown_earlier:
        yield (
            f"WARNING: these logs do not show who wrote {case.unshown_earlier:,} entries that were "
            "promoted earlier. They stay. If only --trust-log vouched for them and no other log "
            "shows their writers, they may be wrong hits: run `keyengine migrate rollback`."
        )


def of_withdrawals(report: Report) -> Iterator[str]:
    if report.withdrawn:
        yield (
            "WARNING: a withdrawn entry may have been served. Chunks that nodes computed on top of "
            "it stay, and so do the copies in their memory: if any node reads schema 2 already, "
            "run `keyengine store erase --namespace` and restart the nodes."
        )


def of_the_store(room: Room, *, is_unexplained: bool, takes_room: bool) -> Iterator[str]:
    """`is_unexplained` says that the namespace has entries, and the store no record of a run."""
    if room.may_evict_records:
        yield (
            f"WARNING: under the policy {room.eviction} the store may evict its records: the "
            "journal that rollback needs, what earlier logs showed, and the list of erased "
            "tenants. Use noeviction or a volatile-* policy until you have pruned."
        )
    if is_unexplained:
        yield (
            "WARNING: this namespace has schema 2 entries, and the store has no record of a "
            "migration. If only nodes wrote them, all is well. If an earlier apply did, the "
            "records were lost: run `keyengine store erase --namespace`, repeat each tenant's "
            "erasure, and give every log again."
        )
    if takes_room and not room.is_known:
        yield (
            "WARNING: the store does not say how much room it has. If the copies fill it, it "
            "may evict legacy entries to take them."
        )


def of_the_unchecked(report: Report) -> Iterator[str]:
    if report.undated:
        yield (
            f"warning: nothing shows that {report.undated:,} entries were written after the log "
            "begins, since the store or the log lacks exact times. If another adapter, tenant or "
            "weight version wrote one before, --trust-log makes it a wrong hit"
        )
    is_promoting = report.promoted.entries or report.already_promoted.entries
    if is_promoting and not report.is_namespace_checked:
        yield (
            "warning: the log does not name the nodes' namespace, so this config's is unchecked. "
            "If it is another, no promoted entry will hit. Use the config that "
            "keyengine.write_config wrote, or add the log of an upgraded node"
        )


def of_pruning(namespace: str, held: list[Holding], legacy: Tally) -> Iterator[str]:
    current = sum(each.entries for each in held if each.namespace == namespace)
    yield f"its namespace has {current:,} entries under schema 2, and only those will hit"
    if legacy.entries and not current:
        yield "warning: nothing has moved to this namespace, so pruning loses the whole cache"
    others = sorted({str(each.namespace) for each in held if each.schema == SCHEMA} - {namespace})
    if others:
        yield (
            f"warning: the store also has entries of the namespace(s) {', '.join(others[:5])}. If "
            f"these nodes wrote them, they will never ask for those of {namespace}"
        )
