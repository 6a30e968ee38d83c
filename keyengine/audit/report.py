from msgspec import Struct, field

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
    ruled_out: int = 0  # requests before the switch that make `clean_for` untrue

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

    @property
    def wrong_hits(self) -> int:
        """Those of the deployed schema."""
        return self.schemas[self.deployed].wrong_hits

    def verdict(self) -> str:
        result = self.schemas[self.deployed]
        subject = f"The deployed schema, {self.deployed} ({SCHEMAS[self.deployed]}),"
        if result.wrong_hits:
            return (
                f"{subject} serves {result.wrong_hits:,} wrong chunks to "
                f"{result.wrong_requests:,} requests of this log."
            )
        scope = "the requests that could be checked" if self.refused else "this log"
        return f"{subject} serves no wrong chunk to {scope}."
