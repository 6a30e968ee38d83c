"""Binds the LoRA, from the token at which it is active."""

from keyengine.errors import IdentityError, quote
from keyengine.producers.base import check_flag
from keyengine.request import Request
from keyengine.request.extra_key import ExtraKey


class LoRAProducer:
    name = "lora"
    covers = ("lora",)

    def __init__(self, *, require_digest: bool = False) -> None:
        self._require_digest = check_flag("require_digest", require_digest)

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        lora = request.lora
        if lora is None:
            return []
        if lora.digest is not None:
            return [ExtraKey(("digest", lora.digest), lora.start)]
        if self._require_digest:
            raise IdentityError(
                f"lora {quote(lora.name)} has no digest and require_digest is set; pass "
                "LoRA(name, digest=adapter_digest(folder))",
                reason="lora_digest_required",
            )
        return [ExtraKey(("name", lora.name), lora.start)]
