"""Generate eager's greedy tokens through torchfuse, and compare speeds with eager and Inductor."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding, PreTrainedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHES = {"growing": "dynamic", "static": "static"}
ROUNDS = 3


def generate(
    model: PreTrainedModel, prompt: BatchEncoding, cache: str, count: int, forward: Callable
) -> tuple[list[int], float]:
    """The new tokens, and the seconds that they took, the prompt's included."""
    model.forward = forward
    start = time.perf_counter()
    output = model.generate(
        **prompt,
        max_new_tokens=count,
        do_sample=False,
        cache_implementation=CACHES[cache],
        disable_compile=True,  # on a GPU, transformers would hand a static cache to Inductor
    )
    tokens = output[0, prompt["input_ids"].shape[1] :].tolist()
    return tokens, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--cache", nargs="+", choices=CACHES, default=["static"])
    parser.add_argument("--no-inductor", action="store_true", help="it takes minutes to compile")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    eager = model.forward

    for cache in arguments.cache:
        torch.compiler.reset()
        forwards = {"eager": eager, "torchfuse": torch.compile(eager, backend="torchfuse")}
        if not arguments.no_inductor:
            forwards["Inductor"] = torch.compile(eager, backend="inductor")

        # The sides take turns, so that a busy machine slows all alike. The first round compiles.
        run = partial(generate, model, prompt.to(device), cache, arguments.tokens)
        runs = {side: [] for side in forwards}
        for _ in range(1 + ROUNDS):
            for side, forward in forwards.items():
                runs[side].append(run(forward))

        expected, _ = runs["eager"][0]
        print(f"\n{cache} cache, on {device}: {tokenizer.decode(expected)!r}")
        for tokens, _ in runs["torchfuse"]:
            if tokens != expected:
                sys.exit(f"torchfuse gives other tokens: {tokenizer.decode(tokens)!r}")
        print(f"  torchfuse gives the same {len(expected)} tokens as eager")
        for side, ((_, first_seconds), *later) in runs.items():
            speed = statistics.median(len(tokens) / seconds for tokens, seconds in later)
            print(f"  {side:9} {speed:5.1f} tokens/s; first run {first_seconds:.1f} s")


if __name__ == "__main__":
    main()
