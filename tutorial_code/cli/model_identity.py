"""What tells one model from another, whatever its name and its files' dates."""

import hashlib
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

from ..models import lora
from ..models.checkpoint import Checkpoint

# Beside the weights, the files that shape rows. A folder may hold others, such as the output.
_SETTINGS = (
    *("config.json", "generation_config.json", lora.CONFIG, "adapter_model.*"),
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)


def model_identity(options: Namespace) -> dict[str, str]:
    """The commit of each checkpoint on the Hub, and a digest of each file of those in a folder."""
    model = Checkpoint(options.hf_model, options.revision)
    parts = {"model": model}
    if options.adapter:
        parts["adapter"] = Checkpoint(options.adapter)
    elif base := lora.base_of(model):
        parts = {"model": base, "adapter": model}
    return {
        f"the {part}'s {name}": value
        for part, checkpoint in parts.items()
        for name, value in _identity(checkpoint, options.trust_remote_code).items()
    }


def _identity(checkpoint: Checkpoint, runs_code: bool) -> dict[str, str]:
    folder = Path(checkpoint.name)
    if not folder.is_dir():
        config = checkpoint.file("config.json") or checkpoint.file(lora.CONFIG)
        assert config
        return {"commit": config.parent.name}  # the Hub's cache has a folder for each commit
    fields = SimpleNamespace(**checkpoint.fields("config.json") or {})
    paths = checkpoint.safetensors(fields) or sorted(folder.glob("pytorch_model*.bin*"))
    for pattern in [*_SETTINGS, *["*.py"] * runs_code]:
        paths += sorted(filter(Path.is_file, folder.glob(pattern)))
    return {path.name: _digest(path) for path in paths}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]  # enough against accidents
