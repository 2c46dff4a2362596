"""Decoding against llama.cpp on the same weights, if its programs are on the PATH."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import torch

from tutorial_code import Trace

from .harness import Result, Timed, print_race, print_table, race
from .workloads import Work, ours, run_ours, theirs

# Each of our ways to store a weight, and llama.cpp's formats of the same size.
SIZES: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "2 bytes": ({}, ("F16", "BF16")),
    "4 bytes": ({"half": False}, ("F32",)),
    "about 1 byte": ({"quantize": "int8"}, ("Q8_0",)),
}
# None of llama.cpp's benchmark programs prints this, so we ask the library that they share.
ASK_FOR_INSTRUCTIONS = """
import ctypes, sys
llama = ctypes.CDLL(sys.argv[1])
llama.llama_backend_init()
llama.llama_print_system_info.restype = ctypes.c_char_p
print(llama.llama_print_system_info().decode())
"""


def instructions(program: Path) -> str:
    """What llama.cpp was built to use. Without vector instructions it is several times slower."""
    folder = program.resolve().parent
    for library in (*folder.glob("libllama.*"), *folder.parent.glob("lib/libllama.*")):
        command = [sys.executable, "-c", ASK_FOR_INSTRUCTIONS, str(library)]
        if answer := subprocess.run(command, capture_output=True, text=True).stdout.strip():
            return answer
    return "unknown, since it has no shared library to ask"


def write_gguf(hf_model: Any, path: Path) -> None:
    """A Llama checkpoint in llama.cpp's format. Timing needs no tokenizer, so it has none."""
    config, writer = hf_model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in hf_model.named_parameters():
        writer.add_tensor(str(names.get_name(name, (".weight",))), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def our_step(model: Any) -> Callable[[Work], Timed]:
    def run(work: Work) -> Timed:
        trace = Trace()
        run_ours(model, trace=trace)(work)
        return Timed(trace.decode_seconds / (trace.steps - 1))  # prefill makes the first token

    return run


def their_step(path: Path, flash_attention: str) -> Callable[[Work], Timed]:
    def run(work: Work) -> Timed:
        steps, depth, threads = work.lengths[0] - 1, len(work.prompts[0]), torch.get_num_threads()
        options = f"-p 0 -n {steps} -d {depth} -t {threads} -ngl 0 -r 1 -o json".split()
        command = ["llama-bench", "-m", str(path), "-fa", flash_attention, *options]
        done = subprocess.run(command, capture_output=True, check=True)
        return Timed(json.loads(done.stdout)[0]["avg_ns"] / 1e9 / steps)

    return run


def like_for_like(results: Mapping[str, Result]) -> list[list[object]]:
    """For each size of weight, our time beside that of llama.cpp's fastest setting."""
    rows: list[list[object]] = []
    for size, (_, kinds) in SIZES.items():
        settings = [name for name in results if name.partition(",")[0] in kinds]
        best, mine = min(settings, key=lambda name: results[name].median), results[f"ours, {size}"]
        rows.append([size, mine, results[best], best, f"{results[best].median / mine.median:.2f}"])
    return rows


def llama_cpp(repeats: int) -> None:
    if not ((program := shutil.which("llama-bench")) and shutil.which("llama-quantize")):
        print("\nllama.cpp is not on the PATH. docs/performance.md says how to build it.")
        return
    built_with = instructions(Path(program))
    print(f"\nllama.cpp was built with: {built_with}")
    if "AVX" not in built_with and "NEON" not in built_with:
        print("That names no AVX or NEON, so this build may be far slower than a native one.")
    contenders = {f"ours, {size}": our_step(ours(**how)) for size, (how, _) in SIZES.items()}
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(theirs(), source := Path(folder, "source.gguf"))
        for kind in (kind for _, kinds in SIZES.values() for kind in kinds):
            path = Path(folder, f"{kind}.gguf")
            subprocess.run(["llama-quantize", source, path, kind], capture_output=True, check=True)
            for flash in ("on", "off"):
                contenders[f"{kind}, flash attention {flash}"] = their_step(path, flash)
        work = Work.of(32, [64])
        results = race(contenders, work, work.shortened(), repeats)
    print_race("One decode step of 1 row: ours, and each setting of llama.cpp", results)
    header = ["A weight takes", "Ours", "llama.cpp", "Its best setting", "Our speed over its"]
    print_table("The same bytes a weight", header, like_for_like(results))
