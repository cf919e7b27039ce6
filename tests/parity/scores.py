"""What transformers computed for a request, and how far qvl is from it."""

from dataclasses import dataclass, fields
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from support.program import Json, Program

FLOAT32_TOLERANCE = 1e-3
# What one minus a sum of float32 probabilities can resolve.
SMALLEST_REMAINDER = 1e-7


@dataclass(frozen=True)
class Reference:
    """The last rows of a prompt. Column 0 is the prompt's own token; float32's likeliest follow."""

    prompt_ids: NDArray[np.int32]
    tokens: NDArray[np.int32]  # [positions, 1 + top]
    float32: NDArray[np.float32]  # their log-probabilities
    bfloat16: NDArray[np.float32]

    @property
    def top(self) -> int:
        return int(self.tokens.shape[1]) - 1


def save_references(path: Path, references: dict[str, Reference]) -> None:
    arrays = {
        f"{case}.{name}": array for case, one in references.items() for name, array in vars(one).items()
    }
    partial = path.with_suffix(".partial.npz")
    np.savez_compressed(partial, **arrays)
    partial.replace(path)


def load_references(path: Path) -> dict[str, Reference]:
    with np.load(path) as arrays:
        cases = dict.fromkeys(key.split(".")[0] for key in arrays)
        return {case: Reference(*(arrays[f"{case}.{f.name}"] for f in fields(Reference))) for case in cases}


def reported_logprobs(reply: Json, reference: Reference) -> NDArray[np.float64]:
    """qvl's values for the reference's tokens; NaN for a token that is not among qvl's likeliest."""
    rows = zip(reply["prompt_logprobs"][-len(reference.tokens) :], reference.tokens.tolist(), strict=True)
    absent = {"logprob": np.nan}
    return np.array([[row.get(str(token), absent)["logprob"] for token in tokens] for row, tokens in rows])


def mean_kl(truth: NDArray[np.floating], other: NDArray[np.floating], shared: NDArray[np.bool_]) -> float:
    """KL(truth || other), averaged over rows, where tokens outside `shared` count as one."""

    def probabilities(logprobs: NDArray[np.floating]) -> NDArray[np.float64]:
        kept = np.where(shared, np.exp(logprobs.astype(np.float64)), 0)
        remainder = np.maximum(1 - kept.sum(axis=1), SMALLEST_REMAINDER)
        return np.column_stack([kept, remainder]).clip(min=np.finfo(np.float64).tiny)

    p, q = probabilities(truth), probabilities(other)
    # q - p sums to zero. With it no term is negative, so rounding cannot cancel a real difference.
    return float((p * np.log(p / q) + q - p).sum(axis=1).mean())


@dataclass(frozen=True)
class Result:
    """One request. The figures are NaN when the prompts differ."""

    tokens: int
    prompt_fault: str = ""
    float32_error: float = np.nan  # the largest
    default_kl: float = np.nan
    bfloat16_kl: float = np.nan

    @property
    def float32_passes(self) -> bool:
        return self.float32_error <= FLOAT32_TOLERANCE


def prompt_fault(reply: Json, reference: Reference) -> str:
    if "error" in reply:
        return str(reply["error"]["message"])
    ours, theirs = reply["prompt_token_ids"], reference.prompt_ids.tolist()
    if ours == theirs:
        return ""
    at = next(i for i in range(len(theirs) + 1) if ours[i : i + 1] != theirs[i : i + 1])
    return (
        f"{len(ours)} ids against {len(theirs)}; from {at}, {ours[at : at + 8]} against {theirs[at : at + 8]}"
    )


def judge(reference: Reference, float32_reply: Json, default_reply: Json) -> Result:
    tokens = len(reference.prompt_ids)
    if fault := prompt_fault(float32_reply, reference) or prompt_fault(default_reply, reference):
        return Result(tokens, fault)
    errors = np.abs(reported_logprobs(float32_reply, reference) - reference.float32)
    default = reported_logprobs(default_reply, reference)
    shared = ~np.isnan(default)
    shared[:, 1:] &= reference.tokens[:, 1:] != reference.tokens[:, :1]  # the prompt's token counts once
    return Result(
        tokens,
        float32_error=float(np.where(np.isnan(errors), np.inf, errors).max()),
        default_kl=mean_kl(reference.float32, default, shared),
        bfloat16_kl=mean_kl(reference.float32, reference.bfloat16, shared),
    )


def compare(
    qvl: Program, checkpoint: Path, cases: dict[str, Json], references: dict[str, Reference], *flags: str
) -> dict[str, Result]:
    """Score every case in float32 and in the default mode."""
    # Twice as many as the reference kept, so that close ranks may swap.
    requests = [
        case | {"max_tokens": 1, "return_token_ids": True, "prompt_logprobs": 2 * references[name].top}
        for name, case in cases.items()
    ]
    float32 = qvl.batch(checkpoint, requests, *flags, "--dtype", "float32", status=None)
    default = qvl.batch(checkpoint, requests, *flags, status=None)
    return {name: judge(references[name], a, b) for name, a, b in zip(cases, float32, default, strict=True)}


def mean_kls(results: dict[str, Result]) -> tuple[float, float]:
    """The default mode's and bfloat16's, over all of a checkpoint's cases."""
    return fmean(r.default_kl for r in results.values()), fmean(r.bfloat16_kl for r in results.values())
