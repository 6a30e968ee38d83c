"""Real SGLang requests, built as its scheduler builds them."""

from array import array

from sglang.srt.managers.mm_utils import pad_mm_tokens
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from sglang.srt.sampling.sampling_params import SamplingParams

from keyengine.adapters.sglang.reqs import EXTRA_KEY_TAG

IMAGE, VIDEO = 49190, 49191


def item(content, *runs, modality=Modality.IMAGE):
    """A media item on runs of (first, last). `content` is its pixels, or its 32-byte identity."""
    if not isinstance(content, bytes):
        made = MultimodalDataItem(modality=modality, offsets=list(runs), feature=content)
        made.set_pad_value()
        return made
    made = MultimodalDataItem(modality=modality, offsets=list(runs))
    made.set_identity(content)
    return made


def make_req(tokens, *items, media_prefix=False, **fields):
    req = Req("request", "", array("q", tokens), SamplingParams(max_new_tokens=64), **fields)
    if items:
        inputs = MultimodalInputs(
            list(items), im_token_id=IMAGE, video_token_id=VIDEO, causal_media_prefix=media_prefix
        )
        req.media_prefix_enabled = media_prefix
        req.origin_input_ids = pad_mm_tokens(req.origin_input_ids, inputs)
        req.extend_image_inputs(inputs)
    return req


def engine_request(request):
    """A `Req` for a keyengine `Request`, and the keyword arguments that `to_request` needs.

    SGLang holds a media id of 64 hex digits, an adapter that starts at 0, and no other tag than
    its extra_key.
    """
    items = [item(bytes.fromhex(m.identifier), (m.offset, m.end - 1)) for m in request.mm]
    lora_id = request.lora and (request.lora.name or "0" * 32)
    fields = {"cache_salt": request.cache_salt, "extra_key": request.tags.get(EXTRA_KEY_TAG)}
    req = make_req(request.tokens, *items, lora_id=lora_id, **fields)
    has_digest = request.lora and request.lora.digest
    return req, {"adapters": {lora_id: request.lora}} if has_digest else {}
