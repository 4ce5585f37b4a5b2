"""Time a BERT of MiniLM-L6's shape on one sequence, at several lengths."""

import argparse
from functools import partial

import torch

from benchmarks import comparison, measure, peers, zoo


@torch.no_grad()
def run_length(name: str, dtype: str, arguments: argparse.Namespace) -> comparison.Result:
    length = int(name.removesuffix(" tokens"))
    model = zoo.mini_lm(arguments.layers).to(getattr(torch, dtype))
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, length))
    expected = model(tokens).last_hidden_state.float()

    def check(side: str, call: measure.Call) -> None:
        got = call().last_hidden_state
        measure.check_close(side, [got], [expected], measure.TOLERANCES[dtype])

    calls = peers.checked_calls(
        model, arguments.peers, lambda compiled: partial(compiled, tokens), check
    )
    weights = zoo.linear_weights(model)
    flops = 2 * length * sum(weight.numel() for weight in weights)
    flops += 4 * length**2 * model.config.hidden_size * arguments.layers  # attention
    weight_bytes = sum(weight.nbytes for weight in weights)
    return comparison.time_calls(calls, arguments.seconds, flops, weight_bytes)


def main() -> None:
    parser = comparison.parser(__doc__, seconds=4.0)
    parser.add_argument("--tokens", nargs="+", type=int, default=[24, 96, 200, 400])
    parser.add_argument("--layers", type=int, default=6)
    peers.add_argument(parser)
    arguments = parser.parse_args()
    title = f"BERT, {arguments.layers} layers"
    names = [f"{length} tokens" for length in arguments.tokens]
    comparison.run(title, names, partial(run_length, arguments=arguments), arguments, peers.PEERS)


if __name__ == "__main__":
    main()
