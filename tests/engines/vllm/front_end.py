"""vLLM's own OpenAI front end and input processor, as release 0.35 lays them out."""

import asyncio
import contextlib
from types import SimpleNamespace

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.utils.request_logger import RequestLogger
from vllm.renderers import renderer_from_config
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request as VLLMRequest

from engines.vllm.builders import VLM


class _Taken(Exception):
    """The front end has handed a request to its engine."""


class FrontEnd:
    def __init__(self, config, *loras):
        renderer = renderer_from_config(config)
        self._processor = InputProcessor(config, renderer)
        self._taken = []
        client = SimpleNamespace(
            generate=self._take,
            errored=False,
            check_admission=lambda count: None,
            model_config=config.model_config,
            vllm_config=config,
            renderer=renderer,
            input_processor=self._processor,
        )
        models = OpenAIServingModels(client, [BaseModelPath(VLM, VLM)])
        self.loras = models.lora_requests
        self.loras |= {lora.lora_name: lora for lora in loras}
        logger = RequestLogger(max_log_len=None)
        shared = {
            "request_logger": logger,
            "chat_template": None,
            "chat_template_content_format": "auto",
            "trust_request_chat_template": True,
            "enable_auto_tools": True,
            "tool_parser": "hermes",
        }
        online = OnlineRenderer(
            model_config=config.model_config,
            renderer=renderer,
            trust_request_mm_kwargs=True,
            **shared,
        )
        self._chat = OpenAIServingChat(
            client, models, "assistant", online_renderer=online, **shared
        )
        self._completion = OpenAIServingCompletion(
            client, models, online_renderer=online, request_logger=logger
        )

    def request(self, body):
        """What the scheduler gets for a body."""
        if "messages" in body:
            serving = self._chat.create_chat_completion(ChatCompletionRequest(**body))
        else:
            serving = self._completion.create_completion(CompletionRequest(**body))
        with contextlib.suppress(_Taken):
            raise AssertionError(f"the front end refused: {asyncio.run(serving)}")
        return self._taken.pop()

    def _take(self, prompt, params, request_id, lora_request=None, **_):
        core = self._processor.process_inputs(
            request_id, prompt, params, ("generate",), None, lora_request
        )
        self._taken.append(VLLMRequest.from_engine_core_request(core, None))
        raise _Taken
