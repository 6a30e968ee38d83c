"""Where vLLM's releases differ in what they hand to a connector.

The release picks the field, so a field that vLLM renames raises and never reads as absent.
"""

import functools
from collections.abc import Collection
from typing import Any

from keyengine.adapters.vllm.releases import Release

_release = functools.cache(Release.installed)


def reads_no_external_kv(request: Any) -> bool:
    """As with `prompt_logprobs`, which needs every prompt token computed."""
    if _release() >= (0, 34):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def resumed_requests(cached_requests: Any) -> Collection[str]:
    """Those whose new blocks replace their old ones. Later releases list them as new requests."""
    return () if _release() >= (0, 34) else cached_requests.resumed_req_ids
