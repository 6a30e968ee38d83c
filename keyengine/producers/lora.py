"""Binds the LoRA, from the token at which it is active."""

from keyengine.errors import IdentityError, quote
from keyengine.producers.base import check_flag
from keyengine.request import Request, values
from keyengine.request.extra_key import EncodedKey, ExtraKey, encoded_key
from keyengine.request.identity import LoRA

_HEADS = {kind: values.pair_head(kind) for kind in ("digest", "name")}


class LoRAProducer:
    name = "lora"
    covers = ("lora",)

    def __init__(self, *, require_digest: bool = False) -> None:
        self._require_digest = check_flag("require_digest", require_digest)

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        lora = request.lora
        return [] if lora is None else [ExtraKey(self._value(lora), lora.start)]

    def encoded_keys(self, request: Request) -> list[EncodedKey]:
        lora = request.lora
        if lora is None:
            return []
        kind, text = self._value(lora)
        return [encoded_key(("lora", _HEADS[kind] + values.encode(text), lora.start, None))]

    def _value(self, lora: LoRA) -> tuple[str, str]:
        if lora.digest is not None:
            return "digest", lora.digest
        if self._require_digest:
            raise IdentityError(
                f"lora {quote(lora.name)} has no digest and require_digest is set; pass "
                "LoRA(name, digest=adapter_digest(folder))",
                reason="lora_digest_required",
            )
        return "name", lora.name
