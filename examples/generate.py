"""Generate eager's greedy tokens through torchfuse, with a growing and with a static KV cache."""

import argparse
import sys
import time
from functools import partial

import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding, PreTrainedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHES = {"growing": "dynamic", "static": "static"}


def generate(
    model: PreTrainedModel, prompt: BatchEncoding, cache: str, count: int
) -> tuple[list[int], float]:
    """The new tokens, and the seconds that they took."""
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
    parser.add_argument("--cache", nargs="+", choices=CACHES, default=list(CACHES))
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    eager_forward = model.forward

    for cache in arguments.cache:
        run = partial(generate, model, prompt.to(device), cache, arguments.tokens)
        model.forward = eager_forward
        expected, _ = run()
        _, eager_seconds = run()

        torch.compiler.reset()
        counters.clear()
        model.forward = torch.compile(eager_forward, backend="torchfuse")
        first_tokens, first_seconds = run()
        tokens, seconds = run()

        print(f"\n{cache} cache: {tokenizer.decode(tokens)!r}")
        if not first_tokens == tokens == expected:
            sys.exit(f"Eager gives other tokens: {tokenizer.decode(expected)!r}")
        print(f"  {len(tokens)} tokens, the same as eager's")
        print(f"  {counters['stats']['unique_graphs']} graphs; first run {first_seconds:.1f} s")
        print(
            f"  torchfuse {len(tokens) / seconds:.1f} tokens/s, "
            f"eager {len(tokens) / eager_seconds:.1f} tokens/s"
        )


if __name__ == "__main__":
    main()
