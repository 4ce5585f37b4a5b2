"""Fine-tune pretrained distilgpt2, model and AdamW step compiled, along eager's loss curve."""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TEXT = """\
The keeper of the lighthouse rose before dawn and climbed the hundred steps to the lamp. She wiped
the salt from the glass, trimmed the wick, and wrote the wind and the tide in a green book. On clear
mornings she could see the ferry leave the harbour, and on grey ones she could only hear its horn.
At noon she mended nets for the fishermen, who paid her in mackerel and news. They told her that the
school had a new roof, that the baker had married, and that the road over the hill was closed again.
In the evening she lit the lamp and counted the ships as they passed the rocks. When the last of
them was safe in the bay, she closed the green book, banked the fire, and slept until the gulls woke
her. In forty years the light never failed, and no ship was lost on that coast.
"""
BATCH_SHAPE = (2, 32)
MAX_DIFFERENCE = 1e-3


def train(batches: Sequence[Tensor], steps: int, compiled: bool) -> tuple[list[float], float]:
    """The loss at each step, and the median seconds of a step."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.to(batches[0].device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    update = optimizer.step
    if compiled:
        model = torch.compile(model, backend="torchfuse")
        update = torch.compile(update, backend="torchfuse")

    torch.manual_seed(0)  # dropout is on, and one seed gives both runs the same masks
    losses, seconds = [], []
    for step in range(steps):
        start = time.perf_counter()
        batch = batches[step % len(batches)]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(" ".join(TEXT.split())).input_ids, device=device)
    rows, length = BATCH_SHAPE
    batches = [batch.view(BATCH_SHAPE) for batch in tokens.unfold(0, rows * length, length)]

    expected, eager_seconds = train(batches, steps, compiled=False)
    losses, seconds = train(batches, steps, compiled=True)

    print("step  torchfuse      eager")
    for step, (loss, eager_loss) in enumerate(zip(losses, expected, strict=True), 1):
        print(f"{step:4} {loss:10.5f} {eager_loss:10.5f}")
    difference = float((torch.tensor(losses) / torch.tensor(expected) - 1).abs().max())
    print(f"Largest relative difference: {difference:.1e}")
    print(f"Each step: torchfuse {seconds * 1000:.0f} ms, eager {eager_seconds * 1000:.0f} ms")
    if not difference <= MAX_DIFFERENCE:
        sys.exit(f"The curves differ by more than {MAX_DIFFERENCE}.")


if __name__ == "__main__":
    main()
