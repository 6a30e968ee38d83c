"""An engine's publisher, with no vLLM behind it."""

from types import SimpleNamespace

from keyengine import Config
from keyengine.adapters.vllm.publisher import Publisher


def publish(path, settings, *, version_file=None, rank=0):
    vllm_config = SimpleNamespace(
        parallel_config=SimpleNamespace(data_parallel_rank=rank),
        model_config=SimpleNamespace(served_model_name="chat", model="/models/base"),
    )
    publisher = Publisher(vllm_config, str(path), version_file and str(version_file))
    publisher.add(Config.load(settings))
    return publisher
