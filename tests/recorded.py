"""Calls whose tokens must never change, since users rely on a seed to repeat a result.

`recorded_tokens.json` holds what the first release gave. To add a call, write it here and run
`python tests/recorded.py`, which records only the calls that the file lacks.
"""

import contextlib
import functools
import io
import json
import tempfile
from pathlib import Path

import tiny
import torch
from transformers import AutoModelForCausalLM

import tutorial_code as tc
from tutorial_code import Sampling
from tutorial_code.cli import main
from tutorial_code.padding import pad_left

FILE = Path(__file__).with_name("recorded_tokens.json")
GPT2 = "distilbert/distilgpt2"
TEXTS = ["My dog", "One, two, three,", "It was late, and " * 12 + "then", "The old lighthouse was"]
SAMPLINGS = {
    "greedy": None,
    "greedy with a penalty": Sampling(temperature=0, repetition_penalty=1.3),
    "one seed": Sampling(temperature=0.9, top_p=0.9, seed=7),
    "a seed each": [
        Sampling(top_k=20, frequency_penalty=0.4, seed=1),
        None,
        Sampling(min_p=0.05, seed=1),
        Sampling(typical_p=0.8, seed=2**70),
    ],
    "torch's seed": Sampling(top_k=40),
}


@functools.cache
def gpt2():
    return tc.load(GPT2, device="cpu")


@functools.cache
def draft():
    """A draft model whose weights do not depend on how transformers initialises them."""
    model, generator = tiny.hf_model(vocab_size=50257).cpu(), torch.Generator().manual_seed(0)
    for _, weight in sorted(model.requires_grad_(False).named_parameters()):
        weight.copy_(torch.rand(weight.shape, generator=generator) - 0.5)
    return model


def after_a_prefix(model, prompts, **options):
    prefix = tc.prefill(model, "Notes:", tokenizer=options["tokenizer"])
    return tc.generate(model, prompts, prefix=prefix, **options)


LOOPS = {
    "generate": tc.generate,
    "after a prefix": after_a_prefix,
    "continuous": functools.partial(tc.generate_continuous, max_batch=2, cache_tokens=80),
    "lookup": tc.generate_speculative,
    "a poor draft": lambda *args, **kw: tc.generate_speculative(*args, draft=draft(), **kw),
    "a perfect draft": lambda *args, **kw: tc.generate_speculative(*args, draft=args[0], **kw),
}


def library(loop, sampling):
    model, tokenizer = gpt2()
    torch.manual_seed(3)
    options = {"max_new_tokens": [8, 4, 8, 6], "min_new_tokens": 2, "stop": "."}
    rows = loop(model, TEXTS, tokenizer=tokenizer, sampling=sampling, **options)
    return [row.token_ids for row in rows]


def inside_transformers(**options):
    model = AutoModelForCausalLM.from_pretrained(GPT2)
    ids, mask = pad_left([gpt2()[1].encode(text) for text in TEXTS])
    torch.manual_seed(3)
    output = tc.hf_generate(model, ids, attention_mask=mask.long(), max_new_tokens=8, **options)
    return output[:, ids.shape[1] :].tolist()


def command_line(from_a_file, *flags):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        (path := Path(folder, "prompts.txt")).write_text("\n".join(TEXTS), "utf-8")
        prompts = [f"--prompts-file={path}"] if from_a_file else [f"--prompt={t}" for t in TEXTS]
        fixed = f"--hf-model {GPT2} --device cpu --max-new-tokens 8 --batch-size 3 --output -"
        assert main([*fixed.split(), *prompts, *flags]) == 0
    return [json.loads(line)["token_ids"] for line in out.getvalue().splitlines()]


CALLS = {
    **{
        f"{name}, {kind}": functools.partial(library, loop, sampling)
        for name, loop in LOOPS.items()
        for kind, sampling in SAMPLINGS.items()
    },
    "hf_generate, greedy": inside_transformers,
    "hf_generate, torch's seed": lambda: inside_transformers(do_sample=True, top_k=40),
    "--prompt, greedy": lambda: command_line(False),
    "--prompt, one seed": lambda: command_line(False, "--top-p=0.9", "--seed=5"),
    "--prompts-file, greedy": lambda: command_line(True),
    "--prompts-file, one seed": lambda: command_line(True, "--top-p=0.9", "--seed=5"),
}

if __name__ == "__main__":
    known = json.loads(FILE.read_bytes()) if FILE.exists() else {}
    known |= {name: call() for name, call in CALLS.items() if name not in known}
    lines = [f"  {json.dumps(name)}: {json.dumps(tokens)}" for name, tokens in known.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
