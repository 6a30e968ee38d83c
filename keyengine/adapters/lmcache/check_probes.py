"""A check on a worker: copy a block before the forward pass, and compare it afterwards.

Only the tokens that were computed again can differ, so a block's layout need not be known.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata

from keyengine.adapters.common.checks import TOLERANCES, Compared, Reading, distance
from keyengine.adapters.lmcache.check_support import cannot_check
from keyengine.adapters.lmcache.grouping import Group

# vLLM keeps these as bytes.
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_UNQUANTIZED = ("auto", "float16", "bfloat16")


class Spot(NamedTuple):
    block: int
    share: float  # of its tokens that the step computes again


class Probe(NamedTuple):
    ticket: str
    spots: tuple[Spot, ...]  # for each KV group


@dataclass
class Readings(KVConnectorWorkerMetadata):
    """From each rank to the scheduler, around whatever else the connector has to report."""

    by_ticket: list[tuple[str, Reading]]
    rest: Any

    def aggregate(self, other: "Readings") -> "Readings":
        rest = self.rest or other.rest
        if self.rest and other.rest:
            rest = self.rest.aggregate(other.rest)
        return Readings(self.by_ticket + other.by_ticket, rest)


def readings_in(report: Any) -> Iterator[tuple[str, Reading]]:
    """`report` is what the workers sent with a step. A `MultiConnector` nests its members'."""
    if isinstance(report, Readings):
        yield from report.by_ticket
    elif isinstance(report, multi_connector.MultiKVConnectorWorkerMetadata):
        for member in report.metadata:
            yield from readings_in(member)


def without_readings(connector_output: Any) -> Any:
    report = connector_output.kv_connector_worker_meta
    return report.rest if isinstance(report, Readings) else report


class _Layer(NamedTuple):
    group: int
    cache: Any
    dtype: Any  # of its numbers
    rows: int  # in a block: a kernel may split one

    def copy_of(self, probe: Probe) -> Any:
        first = probe.spots[self.group].block * self.rows
        numbers = self.cache[first : first + self.rows].view(self.dtype)
        return numbers.to(torch.float32, copy=True)


class Prober:
    def __init__(
        self, vllm_config: Any, groups: Sequence[Group], blocks: int, kv_caches: dict[str, Any]
    ) -> None:
        """Raises if the KV is in a format that it cannot read as numbers."""
        stated = str(vllm_config.cache_config.cache_dtype)
        if stated not in (*_UNQUANTIZED, *_FP8):
            raise cannot_check(f"KV in the format {stated} is not plain numbers")
        self._layers = [
            _Layer(number, cache, _dtype_of(cache, stated), _rows_of(cache, group, blocks))
            for number, group in enumerate(groups)
            for cache in (kv_caches[name] for name in group.layers or kv_caches)
        ]
        dtypes = {vllm_config.model_config.dtype, *(layer.dtype for layer in self._layers)}
        if _has_coarse_products(vllm_config.model_config):
            dtypes.add(torch.bfloat16)
        self._kv_format = max(map(_name_of, dtypes), key=TOLERANCES.__getitem__)
        self._copies: list[tuple[Probe, list[Any]]] = []

    def copy(self, probes: Sequence[Probe]) -> None:
        self._copies = [
            (probe, [layer.copy_of(probe) for layer in self._layers]) for probe in probes
        ]

    def report(self, rest: Any) -> Any:
        """Once the forward pass is over: `rest`, inside the readings if there are any."""
        readings = [(probe.ticket, self._read(probe, copies)) for probe, copies in self._copies]
        self._copies = []
        return Readings(readings, rest) if readings else rest

    def _read(self, probe: Probe, copies: list[Any]) -> Reading:
        alike = defaultdict(list)
        for layer, stored in zip(self._layers, copies, strict=True):
            share = probe.spots[layer.group].share
            alike[layer.group, stored.shape].append(Compared(stored, layer.copy_of(probe), share))
        layers = (layer for blocks in alike.values() for layer in _narrowed(blocks))
        return Reading(distance(layers), self._kv_format)


def _narrowed(blocks: list[Compared]) -> list[Compared]:
    """To the tokens' own numbers, where the changes show which those are.

    If they do not, little has changed, and the block's size can stand in for a token's.
    """
    changed = torch.stack([stored != fresh for stored, fresh, _ in blocks]).any(dim=0)
    if int(changed.sum()) != round(changed.numel() * blocks[0].share):
        return blocks
    return [Compared(stored * changed, fresh * changed) for stored, fresh, _ in blocks]


def _has_coarse_products(model: Any) -> bool:
    is_rounded = model.dtype == torch.float32 and envs.VLLM_FLOAT32_MATMUL_PRECISION != "highest"
    return is_rounded or model.quantization is not None


def _rows_of(cache: Any, group: Group, blocks: int) -> int:
    """vLLM's views are (rows, heads, tokens, numbers), and may span more rows than it uses."""
    if cache.ndim == 4:
        rows, rest = divmod(group.block_size, cache.shape[2])
        if not rest and rows * blocks <= len(cache):
            return int(rows)
    raise cannot_check("the attention back end does not keep its KV block by block")


def _dtype_of(cache: Any, stated: str) -> Any:
    dtype = _FP8.get(stated) if cache.dtype == torch.uint8 else cache.dtype
    if _name_of(dtype) not in TOLERANCES:
        raise cannot_check(f"a layer keeps its KV as {cache.dtype}, and not as plain numbers")
    return dtype


def _name_of(dtype: Any) -> str:
    """AMD's fp8 gives the same bits half the value, which a ratio does not see."""
    return str(dtype).removeprefix("torch.").replace("m3fnuz", "m3fn").removesuffix("fnuz")
