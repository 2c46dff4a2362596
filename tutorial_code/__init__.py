"""Text generation for causal language models, short enough to read.

    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(generate(model, "The capital of France is", tokenizer=tokenizer)[0].text)

The names in `__all__` are the public API. Each is imported at its first use, so that the command
line can answer `--help` without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import generate as generate
    from .api import stream as stream
    from .cache import KVCache as KVCache
    from .continuous import Arrival as Arrival
    from .continuous import generate_continuous as generate_continuous
    from .continuous import stream_continuous as stream_continuous
    from .decoding.beams import generate_beams as generate_beams
    from .decoding.constraints import Constraint as Constraint
    from .engine.drafts import generate_speculative as generate_speculative
    from .engine.results import Completion as Completion
    from .engine.results import Event as Event
    from .engine.results import logprob_tensor as logprob_tensor
    from .engine.results import to_tensors as to_tensors
    from .engine.runner import decode_step as decode_step
    from .hf.loop import hf_generate as hf_generate
    from .hf.loop import hf_loop as hf_loop
    from .models.attention import attention_mask as attention_mask
    from .models.attention import fused_attention as fused_attention
    from .models.attention import reference_attention as reference_attention
    from .models.loading import load as load
    from .prefix import Prefix as Prefix
    from .prefix import prefill as prefill
    from .prompt_cache import PromptCache as PromptCache
    from .sampling import Sampling as Sampling
    from .text.chats import chat_prompt as chat_prompt
    from .tools.grading import grade as grade
    from .tools.invariance import check_batch_invariance as check_batch_invariance
    from .tools.model_check import check_model as check_model
    from .tools.scoring import score as score
    from .tools.trace import Trace as Trace

_HOMES = {
    "Arrival": "continuous",
    "Completion": "engine.results",
    "Constraint": "decoding.constraints",
    "Event": "engine.results",
    "KVCache": "cache",
    "Prefix": "prefix",
    "PromptCache": "prompt_cache",
    "Sampling": "sampling",
    "Trace": "tools.trace",
    "attention_mask": "models.attention",
    "chat_prompt": "text.chats",
    "check_batch_invariance": "tools.invariance",
    "check_model": "tools.model_check",
    "decode_step": "engine.runner",
    "fused_attention": "models.attention",
    "generate": "api",
    "generate_beams": "decoding.beams",
    "generate_continuous": "continuous",
    "generate_speculative": "engine.drafts",
    "grade": "tools.grading",
    "hf_generate": "hf.loop",
    "hf_loop": "hf.loop",
    "load": "models.loading",
    "logprob_tensor": "engine.results",
    "prefill": "prefix",
    "reference_attention": "models.attention",
    "score": "tools.scoring",
    "stream": "api",
    "stream_continuous": "continuous",
    "to_tensors": "engine.results",
}
__all__ = list(_HOMES)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
