"""`explain --id` finds a request by its response's id, as this vLLM renames it."""

from types import SimpleNamespace

import pytest
from vllm.v1.engine.input_processor import InputProcessor

from keyengine.explain.ids import find_by_ids
from keyengine.logs import LogEntry


@pytest.mark.parametrize(("given", "sent"), [("chatcmpl-a", "chatcmpl-a"), ("cmpl-a", "cmpl-a-0")])
def test_the_scheduler_s_id_is_found(given, sent):
    request = SimpleNamespace(request_id=sent, external_req_id=None)
    InputProcessor.assign_request_id(request)
    entry = LogEntry(1, request.request_id)
    assert request.request_id != sent and find_by_ids([entry], [given]) == [entry]
