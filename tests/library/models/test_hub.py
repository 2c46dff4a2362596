"""Loading by name finds what transformers would, on a stand-in for the Hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import hub
import peft
import pytest
import tiny
from folders import edit
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# The Hub's client reads its address on import, so the loads run in a process of their own.
SCRIPT = """
import json, os, warnings
import huggingface_hub, transformers
import peft  # here, as it may warn on import, which says nothing about a load
from tutorial_code import chat_prompt, generate, load

def outcome(name, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model, tokenizer = load(name, device="cpu", **options)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
    found = {"eos": model.eos_ids, "warnings": [str(each.message) for each in caught]}
    found["tokens"] = generate(model, [5, 6], max_new_tokens=4, ignore_eos=True)[0].token_ids
    found["text"] = tokenizer and tokenizer.decode(tokenizer.encode("a b c"))
    if tokenizer and tokenizer.chat_template:
        tools = [{"type": "function", "function": {"name": "f"}}]
        chats = chat_prompt(tokenizer, "q"), chat_prompt(tokenizer, "q", tools=tools)
        found["chats"] = [tokenizer.decode(ids) for ids in chats]
    return found

for name in ("me/chat", "me/half"):
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(name, file)
names = ["me/chat", "me/shards", "me/gated", "me/absent", "me/empty", DEEPSEEK]
results = {name: outcome(name) for name in names}
theirs = transformers.AutoTokenizer.from_pretrained(DEEPSEEK)
results["theirs"] = theirs.decode(theirs.encode("a b c"))

def pinned():
    return {
        "ours": outcome("me/chat", revision="old"),
        "theirs": outcome("me/chat", revision="old", backend="transformers"),
        "with adapter": outcome("me/chat", revision="old", adapter="me/lora"),
        "adapter": outcome("me/lora"),
    }

results["pinned"], results["no revision"] = pinned(), outcome("me/chat", revision="nope")
results["folders"] = [outcome("hub/me/chat@old", adapter=a) for a in (None, "hub/me/lora")]

os.rename("hub", "gone")  # any request would now fail
results["offline"] = {name: outcome(name) for name in ("me/chat", "me/half", "me/shards", "me/new")}
results["pinned offline"] = pinned()
print(json.dumps(results))
"""
CHAT = "{{ messages[0].content }}{{ tools | length * 'x' if tools }}"
DEEPSEEK = "deepseek-ai/deepseek-coder-1.3b-base"


def save_chat_model(folder):
    model, tokenizer = tiny.hf_model(), tiny.letter_tokenizer()
    model.generation_config.eos_token_id = [tiny.EOS, 9]
    model.save_pretrained(folder)
    tokenizer.chat_template = {"default": "plain" + CHAT, "tool_use": "tools" + CHAT}
    tokenizer.save_pretrained(folder)
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()


def save_old_branch_and_its_adapter(root):
    model, tokenizer = tiny.hf_model(seed=1, num_hidden_layers=1), tiny.letter_tokenizer()
    tokenizer.chat_template = "old" + CHAT
    model.save_pretrained(root / "me/chat@old")
    tokenizer.save_pretrained(root / "me/chat@old")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(model, config).save_pretrained(root / "me/lora")
    edit(root / "me/lora", "adapter_config.json", base_model_name_or_path="me/chat", revision="old")


def save_with_renamed_shards(folder):
    tiny.hf_model().save_pretrained(folder, max_shard_size="20KB")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"weights-0'))
    for path in folder.glob("model-0*"):
        path.rename(folder / path.name.replace("model", "weights"))


def save_with_a_misnamed_tokenizer_class(folder):
    tiny.hf_model().save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate("abcĠ")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    fields = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    root = home / "hub"
    save_chat_model(root / "me/chat")
    save_chat_model(root / "me/half")
    save_with_renamed_shards(root / "me/shards")
    save_old_branch_and_its_adapter(root)
    save_with_a_misnamed_tokenizer_class(root / DEEPSEEK)
    (root / "me/empty").mkdir()
    paths = [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")]
    with hub.serve(root) as address:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": address, "HF_HOME": str(home / "cache"), "NO_PROXY": "127.0.0.1"}
        env["PYTHONPATH"] = os.pathsep.join(paths)
        command = [sys.executable, "-c", f"DEEPSEEK = {DEEPSEEK!r}\n{SCRIPT}"]
        done = subprocess.run(command, env=env, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_what_a_half_filled_cache_lacks_is_fetched(results):
    assert results["me/chat"]["eos"] == [tiny.EOS, 9]
    assert results["me/chat"]["chats"] == ["plainq", "toolsqx"]


@pytest.mark.parametrize("when", ["pinned", "pinned offline"])
def test_a_revision_gives_every_file_and_an_adapter_finds_its_own(results, when):
    pinned, (old, tuned) = results[when], results["folders"]
    assert old["chats"] == ["oldq", "oldqx"] and old["eos"] == [tiny.EOS]
    assert results["me/chat"]["tokens"] != old["tokens"] != tuned["tokens"]
    assert pinned["ours"] == pinned["theirs"] == old
    assert pinned["with adapter"] == pinned["adapter"] == tuned


def test_a_revision_that_does_not_exist_is_named(results):
    assert "'me/chat' has no revision 'nope'" in results["no revision"]["error"]


def test_shards_of_any_name_and_no_tokenizer(results):
    assert results["me/shards"]["tokens"] == results["me/chat"]["tokens"]
    assert results["me/shards"]["text"] is None


def test_a_tokenizer_that_transformers_knows_by_its_name(results):
    assert results[DEEPSEEK]["text"] == results["theirs"] == "a b c"


def test_with_no_network_the_cache_serves_and_a_gap_in_it_is_named(results):
    offline = results["offline"]
    for name in ("me/chat", "me/shards"):
        assert offline[name] == results[name]
    assert "generation_config.json of 'me/half' is not cached" in offline["me/half"]["warnings"][0]
    assert "ConnectionError" in offline["me/new"]["error"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("gated", "is gated"), ("absent", "neither a folder nor"), ("empty", "no config.json")],
)
def test_a_repository_that_cannot_be_loaded(results, name, message):
    assert message in results[f"me/{name}"]["error"]
