"""A steering vector changes all KV from the token where it is switched on, and changes no token.

A request names one as `extra={"steering": {"vector": "calm", "scale": 1.5, "start": 0}}`.
"""

from keyengine import ExtraKey, Request, RequestError


class SteeringProducer:
    name = "steering"
    covers = ("extra.steering",)

    def __init__(self, *, library: str = "default") -> None:
        # Two vector libraries may use one name for different vectors.
        self._library = library

    def extra_keys(self, request: Request) -> list[ExtraKey]:
        steering = request.extra.get("steering")
        if steering is None:
            return []
        # An entry that is not read here would be identity that the key drops.
        if not isinstance(steering, dict) or steering.keys() - {"start"} != {"vector", "scale"}:
            raise RequestError("extra.steering takes 'vector', 'scale' and, optionally, 'start'")
        # As values 2 and 2.0 differ, but they steer alike.
        value = [self._library, steering["vector"], float(steering["scale"])]
        return [ExtraKey(value, start=steering.get("start", 0))]
