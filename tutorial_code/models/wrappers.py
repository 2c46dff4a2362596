"""For models that were fine-tuned with the PEFT library. Skip this file unless you use one.

PEFT puts a transformers model inside a class of its own, which we would have to run uncached. Its
usual method, LoRA, only adds small matrices to the inner model's layers, so we can run that model.
"""

from typing import Any

from torch import nn


def without_lora_wrapper(model: Any) -> Any:
    """The model inside PEFT's wrapper, where that is sure to give the same results.

    Prompt tuning, and LoRA that is switched on by certain tokens, do their work in the wrapper
    itself. Such a model keeps its wrapper, and runs uncached.
    """
    if not type(model).__module__.startswith("peft.") or not hasattr(model, "get_base_model"):
        return model
    inner = model.get_base_model()
    plain_lora = all(
        config.peft_type == "LORA" and not getattr(config, "alora_invocation_tokens", None)
        for config in model.peft_config.values()
    )
    patched = any(
        wrapper._forward_hooks or wrapper._forward_pre_hooks or "forward" in vars(wrapper)
        for wrapper in (model, model.base_model)
    )
    same_ids = model.generation_config is inner.generation_config
    return inner if plain_lora and same_ids and not patched and _has_stock_layers(inner) else model


def _has_stock_layers(model: nn.Module) -> bool:
    """False if layers were removed, copied or patched, so that some would not use our attention."""
    found = [part for part in model.modules() if type(part).__name__.endswith("Attention")]
    return len(found) == getattr(model.config, "num_hidden_layers", None) and all(
        getattr(part, "config", None) is model.config and "forward" not in vars(part)
        for part in found
    )
