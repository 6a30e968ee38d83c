from msgspec import Struct, field

from keyengine.key import SCHEMA

CAUSES = {
    "lora": "LoRA",
    "cache_salt": "cache salt",
    "tags": "tags",
    "overlapping_media": "overlapping media",
    "media_16_bit": "16-bit media collision",
    "media": "media id, span or the tokens in it",
    "plugin": "plugin field",
    "lookahead": "lookahead",
}
SCHEMAS = {0: "LMCache up to 0.5.4", 1: "LMCache from 0.5.5", 2: "keyengine"}


class Example(Struct):
    """`reader` was served, at `chunk`, KV that `writer` stored."""

    cause: str
    chunk: int
    reader: str
    writer: str


class SchemaResult(Struct):
    schema: int
    hits: int = 0  # in chunks, wrong ones included
    wrong_hits: int = 0
    wrong_requests: int = 0
    causes: dict[str, int] = {}
    examples: list[Example] = []


class DayOne(Struct):
    """The right hits of the requests after a switch to schema 2, by the way that it was made."""

    switch_after: int
    chunks: int = 0
    no_switch: int = 0  # staying on the legacy schema
    cold: int = 0
    dual: int = 0
    rekey: int = 0
    ruled_out: int = 0  # requests that make `clean_for` untrue: before the switch, or bypassed

    def ways(self) -> list[tuple[str, int]]:
        dual = "dual (unsafe here, so it stays cold)" if self.ruled_out else "dual"
        names = ("no switch, right hits only", "cold switch", dual, "re-key with --trust-log")
        return list(zip(names, (self.no_switch, self.cold, self.dual, self.rekey), strict=True))


class Audit(Struct):
    """What a log would have hit under each schema, and how many of those hits are wrong."""

    deployed: int
    day_one: DayOne
    requests: int = 0
    chunks: int = 0
    refused: dict[str, int] = {}  # by reason; these requests are in no other count
    errors: list[str] = []  # the first few of them
    schemas: list[SchemaResult] = field(default_factory=lambda: list(map(SchemaResult, SCHEMAS)))
    dropped: int = 0  # at least so many requests are missing from the log
    # By reason: bypassed requests whose identity a legacy key loses. Stock nodes had such too.
    bypassed: dict[str, int] = {}
    # The legacy schema, had the bypassed requests used it as on a stock node. None if none did.
    as_stock: SchemaResult | None = None
    warnings: list[str] = []

    @property
    def wrong_hits(self) -> int:
        """Those of the deployed schema."""
        return self.schemas[self.deployed].wrong_hits

    @property
    def is_clean(self) -> bool:
        """Whether the whole log was checked, and shows no wrong hit under the deployed schema."""
        return not (self.wrong_hits or self._stock_wrong_hits() or self._unchecked())

    def verdict(self) -> str:
        result = self.schemas[self.deployed]
        schema = f"deployed schema, {self.deployed} ({SCHEMAS[self.deployed]}),"
        if result.wrong_hits:
            return (
                f"The {schema} serves {result.wrong_hits:,} wrong chunks to "
                f"{result.wrong_requests:,} requests of this log."
            )
        if wrong := self._stock_wrong_hits():
            return (
                f"The {schema} serves {wrong:,} wrong chunks to this traffic on stock nodes, where "
                "no request bypasses it. Entries that they stored may be wrong still."
            )
        if unchecked := self._unchecked():
            return f"The {schema} is not shown to be clean: {'; '.join(unchecked)}."
        if self.bypassed and self.deployed != SCHEMA:
            return (
                f"The {schema} has no wrong hit within this log, but entries that stock nodes "
                "stored for requests like the bypassed ones may be wrong for others."
            )
        return f"The {schema} serves no wrong chunk to this log."

    def _stock_wrong_hits(self) -> int:
        return self.as_stock.wrong_hits if self.as_stock and self.deployed != SCHEMA else 0

    def _unchecked(self) -> list[str]:
        found = []
        if not self.requests:
            found.append("the log holds no request")
        if self.refused:
            found.append(f"{sum(self.refused.values()):,} request(s) could not be checked")
        if self.requests and not (self.refused or self.chunks):
            found.append("no request fills a chunk, so check the chunk size")
        if self.dropped:
            found.append(f"at least {self.dropped:,} request(s) are missing from the log")
        return found


def named_results(audit: Audit) -> list[tuple[str, SchemaResult]]:
    """The rows of a report."""
    rows = [(SCHEMAS[each.schema], each) for each in audit.schemas]
    if audit.as_stock is not None:
        rows.append(("stock nodes, where nothing bypasses", audit.as_stock))
    return rows


def example_rows(audit: Audit) -> list[tuple[int, str, int, str, str]]:
    """The schema, the cause, the chunk, the reader and the writer of each example."""
    rows = (
        (each.schema, CAUSES[pair.cause], pair.chunk, pair.reader, pair.writer)
        for _, each in named_results(audit)
        for pair in each.examples
    )
    return list(dict.fromkeys(rows))
