"""Text generation for causal language models, short enough to read.

    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(generate(model, "The capital of France is", tokenizer=tokenizer)[0].text)

The names in `__all__` are the public API. Each is imported at its first use, so that the command
line can answer `--help` without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Arrival as Arrival
    from .api import generate as generate
    from .api import generate_continuous as generate_continuous
    from .api import generate_speculative as generate_speculative
    from .api import stream as stream
    from .api import stream_continuous as stream_continuous
    from .cache import KVCache as KVCache
    from .decoding.beams import generate_beams as generate_beams
    from .decoding.by_hand import decode_step as decode_step
    from .decoding.by_hand import prefill as prefill
    from .decoding.constraints import Constraint as Constraint
    from .engine.engine import Engine as Engine
    from .engine.runner import current_pass as current_pass
    from .hf.adapter import cache_kind as cache_kind
    from .hf.loop import hf_generate as hf_generate
    from .hf.loop import hf_loop as hf_loop
    from .models.attention import attention_mask as attention_mask
    from .models.attention import fused_attention as fused_attention
    from .models.attention import reference_attention as reference_attention
    from .models.loading import load as load
    from .results import Completion as Completion
    from .results import Event as Event
    from .results import logprob_tensor as logprob_tensor
    from .results import to_tensors as to_tensors
    from .reuse.prefix import Prefix as Prefix
    from .reuse.prompt_cache import PromptCache as PromptCache
    from .sampling import Sampling as Sampling
    from .text.chats import chat_prompt as chat_prompt
    from .tools.grading import grade as grade
    from .tools.invariance import check_batch_invariance as check_batch_invariance
    from .tools.model_check import check_model as check_model
    from .tools.scoring import score as score
    from .tools.trace import Trace as Trace

_HOMES = {
    "Arrival": "api",
    "Completion": "results",
    "Constraint": "decoding.constraints",
    "Engine": "engine.engine",
    "Event": "results",
    "KVCache": "cache",
    "Prefix": "reuse.prefix",
    "PromptCache": "reuse.prompt_cache",
    "Sampling": "sampling",
    "Trace": "tools.trace",
    "attention_mask": "models.attention",
    "cache_kind": "hf.adapter",
    "chat_prompt": "text.chats",
    "check_batch_invariance": "tools.invariance",
    "check_model": "tools.model_check",
    "current_pass": "engine.runner",
    "decode_step": "decoding.by_hand",
    "fused_attention": "models.attention",
    "generate": "api",
    "generate_beams": "decoding.beams",
    "generate_continuous": "api",
    "generate_speculative": "api",
    "grade": "tools.grading",
    "hf_generate": "hf.loop",
    "hf_loop": "hf.loop",
    "load": "models.loading",
    "logprob_tensor": "results",
    "prefill": "decoding.by_hand",
    "reference_attention": "models.attention",
    "score": "tools.scoring",
    "stream": "api",
    "stream_continuous": "api",
    "to_tensors": "results",
}
__all__ = list(_HOMES)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
