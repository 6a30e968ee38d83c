"""Tokens and names that are safe to hand to stock LMCache where it is addressed by tokens alone.

Its SDK and its TensorRT-LLM connectors hash the tokens that they are given and ignore the rest of
a request. They get *carrier tokens* instead, in which each chunk spells its own schema 2 digest.
"""

from msgspec import Struct

from keyengine.adapters.common.revision import refuse_moving
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError
from keyengine.legacy.phases import PhasePolicy
from keyengine.request import Request
from keyengine.request.tokens import unpack
from keyengine.targets import lmcache_mp

CARRIER_SETTINGS = {"phase": "native", "target": "lmcache-mp"}


class Address(Struct, frozen=True):
    """What to tell LMCache in place of the model's name, the prompt and the salt.

    `tokens` stands for the prompt's full chunks, position for position. Never give it to a model.
    """

    model_name: str
    tokens: list[int]
    cache_salt: str

    def __repr__(self) -> str:
        return f"<Address of {len(self.tokens)} tokens under {self.model_name}>"


def check_carries(engine: KeyEngine) -> None:
    config = engine.config
    # Entries that these paths wrote with the prompt's own tokens left the media out.
    if config.target != "lmcache-mp" or PhasePolicy.of(engine).is_migrating:
        raise ConfigError(
            f"the target is {config.target!r} and the phase {config.phase!r}; carrier tokens need "
            "target = 'lmcache-mp' and phase = 'native'"
        )
    refuse_moving(config.revision)


def carrier_address(engine: KeyEngine, request: Request) -> Address:
    """For an engine that has passed `check_carries`."""
    address = lmcache_mp.address_of(engine.keys(request), engine.config.chunk_size)
    return Address(address.model, unpack(address.packed_tokens).tolist(), address.salt)
