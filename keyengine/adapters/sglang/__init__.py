"""SGLang's `Req`, and the plugin that names HiCache's stored pages. See docs/sglang.md."""

from keyengine.adapters.sglang.plugin import register
from keyengine.adapters.sglang.reqs import to_request
from keyengine.adapters.sglang.settings import to_config

__all__ = ["register", "to_config", "to_request"]
