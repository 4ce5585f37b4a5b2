"""Time bare matrix products over ATen, and over oneDNN on weights that it packed beforehand.

A case is LAYOUT:MxNxK or LAYOUT:BxMxNxK, for [B,] M rows, N columns and depth K. The layout says
whether each operand is stored as it is multiplied (n) or transposed (t), so `linear` is nt.
"""

import argparse
import itertools
import math
import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import comparison, limits, measure, peers

_ROWS = (1, 2, 4, 8, 24, 96, 336, 1024)
CASES = [
    *(f"nt:{rows}x3072x768" for rows in _ROWS),
    *(f"nt:{rows}x768x3072" for rows in (1, 4, 24, 96)),
    "nt:336x1536x384",
    "nt:2048x768x768",
    *(
        f"{layout}:{shape}"
        for layout in ("nn", "tn", "tt")
        for shape in ("4x3072x768", "24x3072x768", "96x768x3072", "2048x384x384")
    ),
    "nn:1x3072x768",
    "nt:1x4099x1001",
    "nt:3x1001x2051",
    "nt:37x1531x771",
    "nt:509x1021x515",
    "nn:7x2053x999",
    "tn:131x517x1027",
    "tt:67x1003x769",
    "nt:12x128x128x64",
    "nn:12x128x64x128",
    "nt:32x1x1024x128",
    "tn:5x61x203x333",
]
_CASE = re.compile(r"[nt]{2}:[1-9]\d*(x[1-9]\d*){2,3}")
_MOST_COPIES = 4096  # so a weight of a few kilobytes does stay in cache


def product(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight


def operand(letter: str, dtype: torch.dtype, *shape: int) -> Tensor:
    values = torch.randn(shape).to(dtype)
    return values.mT.contiguous().mT if letter == "t" else values


def rotating(function: peers.Function, x: Tensor, weights: Iterator[Tensor]) -> measure.Call:
    return lambda: function(x, next(weights))


def onednn_linear(x: Tensor, packed: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


def onednn_supports(dtype: str) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == "bfloat16":
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == "float32" or torch.ops.mkldnn._is_mkldnn_fp16_supported()


@torch.no_grad()
def run_case(name: str, dtype: str, arguments: argparse.Namespace) -> comparison.Result:
    torch.manual_seed(0)
    layout, shape = name.split(":")
    *batch, rows, columns, depth = map(int, shape.split("x"))
    x = operand(layout[0], getattr(torch, dtype), *batch, rows, depth)
    weight = operand(layout[1], x.dtype, *batch, depth, columns)
    expected = product(x.float(), weight.float())

    def check(side: str, call: measure.Call) -> None:
        measure.check_close(side, [call()], [expected], measure.TOLERANCES[dtype])

    # A model reads each weight from memory. The sides share one cycle through the copies, so
    # that none of them finds a weight that another has just brought into the cache.
    count = min(math.ceil(limits.bytes_beyond_cache() / weight.nbytes), _MOST_COPIES)
    copies = itertools.cycle([weight.clone() for _ in range(count)])
    compiled_peers = [peer for peer in arguments.peers if peer != "onednn"]
    calls = peers.checked_calls(
        product, compiled_peers, partial(rotating, x=x, weights=copies), check
    )
    if "onednn" in arguments.peers and layout == "nt" and not batch and onednn_supports(dtype):
        packed = [torch.ops.mkldnn._reorder_linear_weight(weight.mT, rows) for _ in range(count)]
        calls["onednn"] = rotating(onednn_linear, x, itertools.cycle(packed))
        check("onednn", calls["onednn"])
    flops = 2 * rows * weight.numel()
    return comparison.time_calls(calls, arguments.seconds, flops, weight.nbytes)


def case_name(text: str) -> str:
    if not _CASE.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a case such as nt:24x3072x768")
    return text


def main() -> None:
    parser = comparison.parser(__doc__, seconds=1.0)
    parser.add_argument("cases", nargs="*", type=case_name, help="in place of the usual ones")
    parser.add_argument("-k", nargs="+", default=[""], metavar="TEXT", help="names that hold TEXT")
    peers.add_argument(parser, ("eager", "onednn"))
    arguments = parser.parse_args()
    names = comparison.matching(parser, arguments.cases or CASES, arguments.k)
    print(f"Limits: {limits.describe()}")
    comparison.run("Bare products", names, partial(run_case, arguments=arguments), arguments)


if __name__ == "__main__":
    main()
