"""Time programs around a matrix product, over the faster of eager and Inductor."""

import argparse
from functools import partial

import torch

from benchmarks import comparison, measure, peers
from benchmarks.product_programs import PROGRAMS


@torch.no_grad()
def run_program(name: str, dtype: str, arguments: argparse.Namespace) -> comparison.Result:
    torch.manual_seed(0)
    program = PROGRAMS[name]().converted(getattr(torch, dtype))
    reference = program.converted(torch.float32)
    expected = reference(*reference.inputs)

    def check(side: str, call: measure.Call) -> None:
        measure.check_close(side, [call()], [expected], measure.TOLERANCES[dtype])

    calls = peers.checked_calls(
        program, arguments.peers, lambda compiled: partial(compiled, *program.inputs), check
    )
    return comparison.time_calls(calls, arguments.seconds, program.flops, program.streamed_bytes())


def main() -> None:
    parser = comparison.parser(__doc__, seconds=1.5)
    parser.add_argument("-k", nargs="+", default=[""], metavar="TEXT", help="names that hold TEXT")
    peers.add_argument(parser)
    arguments = parser.parse_args()
    names = comparison.matching(parser, PROGRAMS, arguments.k)
    # Freezing dequantises a weight once and keeps it, which is another program: it stands beside.
    run_case = partial(run_program, arguments=arguments)
    comparison.run("Product programs", names, run_case, arguments, best_of=("inductor", "eager"))


if __name__ == "__main__":
    main()
