"""Text generation for causal language models, short enough to read.

    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(generate(model, "The capital of France is", tokenizer=tokenizer)[0].text)

The names in `__all__` are the public API. Each is imported at its first use, so that the command
line can answer `--help` without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .beams import generate_beams as generate_beams
    from .cache import KVCache as KVCache
    from .chats import chat_prompt as chat_prompt
    from .constraints import Constraint as Constraint
    from .continuous import Arrival as Arrival
    from .continuous import generate_continuous as generate_continuous
    from .continuous import stream_continuous as stream_continuous
    from .generation import generate as generate
    from .generation import stream as stream
    from .grading import grade as grade
    from .hf_bridge import hf_generate as hf_generate
    from .hf_bridge import hf_loop as hf_loop
    from .invariance import check_batch_invariance as check_batch_invariance
    from .model_check import check_model as check_model
    from .models.attention import attention_mask as attention_mask
    from .models.attention import fused_attention as fused_attention
    from .models.attention import reference_attention as reference_attention
    from .models.loading import load as load
    from .prefix import Prefix as Prefix
    from .prefix import prefill as prefill
    from .prompt_cache import PromptCache as PromptCache
    from .results import Completion as Completion
    from .results import Event as Event
    from .results import logprob_tensor as logprob_tensor
    from .results import to_tensors as to_tensors
    from .runner import decode_step as decode_step
    from .sampling import Sampling as Sampling
    from .scoring import score as score
    from .speculative import generate_speculative as generate_speculative
    from .trace import Trace as Trace

_HOMES = {
    "Arrival": "continuous",
    "Completion": "results",
    "Constraint": "constraints",
    "Event": "results",
    "KVCache": "cache",
    "Prefix": "prefix",
    "PromptCache": "prompt_cache",
    "Sampling": "sampling",
    "Trace": "trace",
    "attention_mask": "models.attention",
    "chat_prompt": "chats",
    "check_batch_invariance": "invariance",
    "check_model": "model_check",
    "decode_step": "runner",
    "fused_attention": "models.attention",
    "generate": "generation",
    "generate_beams": "beams",
    "generate_continuous": "continuous",
    "generate_speculative": "speculative",
    "grade": "grading",
    "hf_generate": "hf_bridge",
    "hf_loop": "hf_bridge",
    "load": "models.loading",
    "logprob_tensor": "results",
    "prefill": "prefix",
    "reference_attention": "models.attention",
    "score": "scoring",
    "stream": "generation",
    "stream_continuous": "continuous",
    "to_tensors": "results",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
