"""Edits to a saved checkpoint, and a check of what it then loads as."""

import json
from pathlib import Path

import tiny
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file

from tutorial_code import prefill

IDS = tiny.random_ids(30)


def edit(folder, name="config.json", without=(), **fields):
    old = json.loads((folder / name).read_bytes())
    (folder / name).write_text(json.dumps({k: old[k] for k in old if k not in without} | fields))


def edit_weights(folder, change):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def assert_logits(model, reference):
    expected = reference(torch.tensor([IDS], device=reference.device)).logits[:, -1].detach()
    torch.testing.assert_close(prefill(model, IDS).logits.cpu(), expected.cpu(), atol=3e-4, rtol=0)


def cached_folder(name):
    """The folder of a model that was loaded before. To load from there asks the Hub nothing."""
    return Path(try_to_load_from_cache(name, "config.json")).parent
