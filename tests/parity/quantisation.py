"""Scores a text on real weights with --quant q8 and q4, and with llama.cpp's Q8_0 and Q4_0. Each of qvl's
must be no further from transformers in float32, in mean KL and in how often the likeliest token agrees,
even once the checkpoint has outliers."""

import argparse
import inspect
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from bench.peers import converted
from parity.scores import mean_kl
from support import sources
from support.adapters import read_checkpoint
from support.checkpoints import write_safetensors
from support.program import Program
from support.weights import add_outliers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = {"q8": "q8_0", "q4": "q4_0"}
CONTEXT, CHUNKS = 256, 24
# llama-perplexity keeps the predictions that the second half of each chunk makes.
SCORED = CONTEXT // 2 - 1
TOP = 24
ROW = "{:<28} {:>9} {:>10}  {}"

Floats = NDArray[np.float64]
Tokens = NDArray[np.int32]


def sample_text() -> str:
    """Prose from a manual, a licence, and code."""
    parts = [
        topics["types"],
        (sources.ROOT / "LICENSE").read_text(),
        inspect.getsource(statistics.NormalDist),
    ]
    return "\n\n".join([*(" ".join(part.split())[:9500] for part in parts[:2]), parts[2]])


def run_llama_cpp(checkpoint: Path, source: Path, cache: Path, kind: str, folder: Path) -> Path:
    """The file of log-probabilities that llama-perplexity writes."""
    programs, text, out = source.resolve() / "build/bin", folder / "text", folder / kind
    script = [sys.executable, source / "convert_hf_to_gguf.py", checkpoint, "--outtype", "f16"]
    whole = converted(checkpoint, cache, "f16.gguf", lambda to: [*script, "--outfile", to])
    model = converted(
        checkpoint, cache, f"{kind}.gguf", lambda to: [programs / "llama-quantize", whole, to, kind]
    )
    text.write_text(sample_text())
    flags = ["-c", CONTEXT, "--chunks", CHUNKS, "-t", len(os.sched_getaffinity(0)), "--offline"]
    command = [programs / "llama-perplexity", "-m", model, "-f", text, "--save-all-logits", out, *flags]
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    return out


def read_chunks(path: Path) -> Tokens:
    context, _, chunks = np.fromfile(path, np.int32, 3, offset=8)
    return np.fromfile(path, np.int32, chunks * context, offset=20).reshape(chunks, context)


def read_llama_cpp(path: Path, tokens: Tokens) -> tuple[Floats, Tokens]:
    """The log-probabilities of `tokens`, and the likeliest token, at each position."""
    _, vocabulary, _ = np.fromfile(path, np.int32, 3, offset=8)
    row = np.dtype([("scale", "<f4"), ("least", "<f4"), ("steps", "<u2", vocabulary + vocabulary % 2)])
    rows = np.memmap(path, row, "r", offset=20 + read_chunks(path).nbytes)
    steps = np.take_along_axis(rows["steps"], tokens, 1).astype(np.float64)
    return rows["least"][:, None] + rows["scale"][:, None] * steps, rows["steps"].argmax(1).astype(np.int32)


def run_transformers(checkpoint: Path, chunks: Tokens) -> tuple[Floats, Tokens]:
    """The likeliest tokens at each position, after their log-probabilities."""
    import torch

    from support.transformers_model import load_model

    model, best = load_model(checkpoint, "float32"), []
    with torch.no_grad():
        for chunk in torch.tensor(chunks).long():
            logits = model(chunk[None], use_cache=False, logits_to_keep=SCORED + 1).logits
            best.append(logits[0, :-1].double().log_softmax(-1).topk(TOP))
    return torch.cat([one.values for one in best]).numpy(), torch.cat(
        [one.indices for one in best]
    ).int().numpy()


def run_qvl(qvl: Program, model: Path, chunks: Tokens, tokens: Tokens, *flags: str) -> tuple[Floats, Tokens]:
    """As read_llama_cpp, with NaN for a token that is not among qvl's likeliest."""
    requests = [
        {"prompt_token_ids": chunk, "max_tokens": 0, "prompt_logprobs": 2 * TOP} for chunk in chunks.tolist()
    ]
    rows = [row for reply in qvl.batch(model, requests, *flags) for row in reply["prompt_logprobs"][-SCORED:]]
    absent = {"logprob": np.nan}
    pairs = zip(rows, tokens.tolist(), strict=True)
    logprobs = [[row.get(str(token), absent)["logprob"] for token in wanted] for row, wanted in pairs]
    likeliest = [int(min(row.items(), key=lambda item: item[1]["rank"])[0]) for row in rows]
    return np.array(logprobs), np.array(likeliest, np.int32)


def with_outliers(checkpoint: Path, folder: Path) -> Path:
    tensors = read_checkpoint(checkpoint)
    add_outliers(tensors)
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    write_safetensors(folder / "model.safetensors", tensors, "bf16")
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(prog="parity.quantisation", description=__doc__)
    parser.add_argument(
        "--llama-cpp", type=Path, required=True, help="its source, with programs in build/bin"
    )
    parser.add_argument("--model", default=MODEL, help=f"a hub id or a folder (default: {MODEL})")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    sources.add_location_arguments(parser)
    args = parser.parse_args()
    qvl, checkpoint = Program(args.qvl.resolve(), 3600), sources.find_checkpoint(args.model)

    passes = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = {
            q: run_llama_cpp(checkpoint, args.llama_cpp, args.cache, k, folder) for q, k in PEERS.items()
        }
        chunks = read_chunks(files["q8"])
        truth, tokens = run_transformers(checkpoint, chunks)
        models = {"": checkpoint, ", with outliers": with_outliers(checkpoint, folder / "outliers")}
        print(ROW.format(f"{len(tokens)} positions", "mean KL", "top token", "").rstrip())
        for quant, kind in PEERS.items():
            results = {f"llama.cpp {kind.upper()}": read_llama_cpp(files[quant], tokens)}
            for name, model in models.items():
                flags = ("--quant", quant, "--device", args.device)
                results[f"qvl {quant}{name}"] = run_qvl(qvl, model, chunks, tokens, *flags)
            # All are judged on the same tokens.
            shared = ~np.isnan(sum(logprobs for logprobs, _ in results.values()))
            figures = [
                (name, mean_kl(truth, logprobs, shared), float((likeliest == tokens[:, 0]).mean()))
                for name, (logprobs, likeliest) in results.items()
            ]
            for name, kl, agreement in figures:
                is_near = kl <= figures[0][1] and agreement >= figures[0][2]
                passes &= is_near
                row = ROW.format(name, f"{kl:.5f}", f"{agreement:.1%}", "" if is_near else "FAIL")
                print(row.rstrip(), flush=True)
    return 0 if passes else 1


if __name__ == "__main__":
    sys.exit(main())
