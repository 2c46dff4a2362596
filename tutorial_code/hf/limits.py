"""What `hf_loop` cannot do. Each is refused by name, since ignoring it would change the result."""

from typing import Any

import torch

from ..models.configs import CACHE_KEYWORDS
from ..padding import positions_from_mask
from .wrappers import input_changer, peft_arguments

_HARMLESS = ("attention_mask", "use_cache", "logits_to_keep", "cache_position")


def refuse_unsupported(model: Any, config: Any, model_kwargs: dict[str, Any]) -> None:
    def refuse(what: str, advice: str = "") -> None:
        raise ValueError(f"hf_loop does not support {what}{advice}")

    if model.config.is_encoder_decoder:
        refuse(f"the encoder-decoder model {model.config.model_type}")
    if changer := input_changer(model):
        refuse(f"{changer}, which changes the model's input", ": use generate()")
    for name in peft_arguments(model) - {"adapter_names"}:
        refuse(f"PEFT's {name}", ": use generate()")
    if (config.num_beams or 1) > 1:
        refuse(f"beam search (num_beams={config.num_beams})")
    for name in (
        *("output_attentions", "output_hidden_states", "penalty_alpha", "dola_layers"),
        *("prompt_lookup_num_tokens", "assistant_early_exit", "constraints", "force_words_ids"),
        "use_mtp",
    ):
        if value := getattr(config, name, None):
            refuse(f"{name}={value!r}")
    # Ours is a static cache, so only the kinds that promise more than that are refused.
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid", "sliding_window"):
        refuse(f"cache_implementation={config.cache_implementation!r}")
    for name, value in model_kwargs.items():
        if name in CACHE_KEYWORDS and value is not None:
            if value.get_seq_length() > 0 or getattr(value, "_is_user_defined", False):
                refuse(f"a caller's cache ({name})", ": use prefill() and generate(prefix=)")
        elif name == "position_ids" and value is not None:
            mask = model_kwargs.get("attention_mask")
            ours = positions_from_mask(torch.ones_like(value) if mask is None else mask)
            if ((ours >= 0) & (ours != value)).any():
                refuse("position_ids that differ from the attention mask's")
        elif value is not None and name not in _HARMLESS:
            refuse(name)
