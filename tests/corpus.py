"""Programs that between them reach every schedule and helper.

`python tests/corpus.py` runs them on the GPU, as compute-sanitizer needs.
`--emulate [TARGET]` needs none.
"""

import argparse
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from harness import check, randn

HALF, BF16, F64 = torch.float16, torch.bfloat16, torch.float64


@dataclass
class Entry:
    function: object
    inputs: object
    #: Text that the sm_90 kernels must hold, which shows that the schedule was reached.
    reaches: tuple = ()
    launches: int = 1
    #: Whether the shapes allow 16-byte loads.
    vectors: bool = True
    #: Whether a GPU first makes keys in a kernel of their own, for ATen to sort.
    sorts: bool = False
    cpu_kernels: int = 1


def normal(*shapes, dtype=torch.float32):
    return lambda: [randn(*shape, dtype=dtype) for shape in shapes]


def whole(*shape, dtype):
    return lambda: [torch.randint(0, 4, shape).to(dtype)]


def with_nan_and_ties(*shape, dtype=torch.float32):
    def make():
        x = torch.randint(-3, 4, shape).to(dtype)
        x[1, 5] = x[1, 9] = torch.nan
        x[2] = -torch.inf
        x[3, -1] = torch.inf
        x[0, : shape[1] // 2] = -torch.inf
        return [x]

    return make


def softmax(x):
    return x.softmax(-1)


def all_reductions(dim):
    return lambda x: (
        x.sum(dim), x.prod(dim), x.amax(dim), x.amin(dim), x.any(dim), x.all(dim), x.argmax(dim)
        if x.dtype != torch.bool else x.sum(dim),
    )  # fmt: skip


def layer_norm_backward(grad, x, weight):
    _, mean, scale = torch.native_layer_norm(x, weight.shape, weight, None, 1e-5)
    arguments = grad, x, weight.shape, mean, scale, weight, weight, [True] * 3
    return torch.ops.aten.native_layer_norm_backward(*arguments)


def batch_norm(x, mean, variance):
    return F.batch_norm(x, mean, variance, training=True).relu()


def running_total(x, total):
    return x * total.add_(x.sum(1))[:, None]


def update_all(*tensors):
    torch._foreach_mul_(tensors, 0.5)
    torch._foreach_add_(tensors, 1)


def int8_linear(x, weights, scales):
    return F.linear(x, weights.to(x.dtype)) * scales


def int4_linear(x, packed, scales):
    nibbles = torch.stack([packed & 15, packed >> 4], 2).view(*scales.shape, -1)
    return F.linear(x, ((nibbles.to(x.dtype) - 8) * scales[:, :, None]).flatten(1))


def quantised(x, weights, scales, stored=torch.int8, dtype=torch.float32):
    return lambda: [
        randn(*x, dtype=dtype),
        torch.randint(0, 256, weights).to(stored),
        randn(*scales, dtype=dtype) / 64,
    ]


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def distances(a, b):
    return (a[:, None] - b).abs().sum(-1)


def nearest(x, centres):
    return (x[:, None] - centres).square().sum(-1).argmin(1)


def kernel_sums(x, y, weights):
    return (-(x[:, None] - y).square().sum(-1)).exp() @ weights


def soft_minima(x, y):
    cost = (x[:, None] - y).abs().sum(-1)
    rows = (-cost).logsumexp(1)
    return (-cost - rows[:, None]).logsumexp(0)


def running_from_the_end(x):
    return x.flip(-1).logcumsumexp(-1).flip(-1)


def add_rows(table, index, rows):
    table.index_add_(0, index, rows.tanh())


def rows_for(places, count, width, dtype=torch.float32):
    """Half of them go to one place."""
    return lambda: [
        randn(places, width, dtype=dtype),
        torch.randint(places, (count,)) * (torch.arange(count) % 2),
        randn(count, width, dtype=dtype),
    ]


def pooled(x):
    return F.max_pool2d(x.relu(), 3, 2, 1, return_indices=True)


def pooling_gradient(grad, x):
    return torch.ops.aten.avg_pool2d_backward(grad, x, [3], [2], [1], False, False, None)


def depthwise(x, weight):
    return F.silu(F.conv2d(x.permute(0, 3, 1, 2), weight, padding="same", groups=len(weight)))


def stencil(x):
    padded = F.pad(x, (0, 0, 1, 1), "reflect")
    return padded[:, :-2] + padded[:, 2:] - 2 * x


def _several(dtypes, name, dim, shape, reaches):
    return {
        f"{name} of {str(dtype)[6:]}": Entry(
            all_reductions(dim), whole(*shape, dtype=dtype), reaches, vectors=dtype.itemsize > 1
        )
        for dtype in dtypes
    }


CORPUS = {
    "loop": Entry(lambda x, b: F.gelu(x + b), normal((33, 64), (64,)), ("load<4, true>",)),
    "loop of bfloat16": Entry(
        lambda x, y: F.silu(x) * y, normal((9, 64), (9, 64), dtype=BF16), ("load<8, true>",)
    ),
    "loop of several steps": Entry(lambda x: x * 2, normal((1100, 1000)), ("k < 4",)),
    "loop with an odd tail": Entry(
        lambda x: x.exp(), normal((1027,)), ("load<4, true>", "_section1")
    ),
    "loop of odd rows": Entry(
        lambda x, b: x + b, normal((5, 7), (7,)), ("load<1, true>",), vectors=False
    ),
    "loop at an odd offset": Entry(lambda x: x[1:] - x[:-1], normal((513,)), ("shifted<4>",)),
    "scalar": Entry(lambda x: x + 1, normal(()), vectors=False),
    "tiles in": Entry(lambda x, y: x + y.t(), normal((70, 44), (44, 70)), ("tile_in",)),
    "tiles out": Entry(
        lambda x: (x + 1, x.mT.contiguous()), normal((2, 72, 72), dtype=HALF), ("tile_",)
    ),
    "tiles of odd pitch": Entry(
        lambda x, y: x + y.t(), normal((35, 131), (131, 35), dtype=HALF), ("store_relayed<8>",)
    ),
    "lookup": Entry(
        lambda i, table: table[i] * 2,
        lambda: [torch.randint(-5, 5, (9,)), randn(5, 32)],
        ("check_index",),
    ),
    "pieces": Entry(
        lambda x, y: torch.cat([x, y], 1).sin(), normal((6, 8), (6, 12)), ("_section1",)
    ),
    "batch": Entry(update_all, normal((8, 8), (5,), (8, 8), (1024,), (5,)), ("block - first",)),
    "short rows": Entry(softmax, with_nan_and_ties(70, 24), ("warp_reduce<8>",)),
    "short odd rows": Entry(
        softmax, normal((9, 37), dtype=HALF), ("load<1, true>",), vectors=False
    ),
    "odd rows": Entry(
        lambda x, w: softmax(x * w), normal((9, 197), (197,), dtype=HALF), ("skew", "shifted<8>")
    ),
    "many short rows": Entry(softmax, normal((2701, 25), dtype=BF16), ("run_in", "run_out")),
    "three channels": Entry(lambda x: x.mT.contiguous(), normal((2, 11_001, 3)), ("run_in",)),
    "rows side by side": Entry(
        lambda x, y: (x * y.t()).sum(1), normal((70, 104), (104, 70)), ("discrete_reduce<16,",)
    ),
    "rows in shared memory": Entry(softmax, normal((3, 32_767)), ("load_kept", "load_some")),
    "rows in registers": Entry(
        lambda x, w: F.layer_norm(x, w.shape, w), normal((3, 4096), (4096,)), ("block_reduce",)
    ),
    "rows that fill the registers": Entry(
        softmax, normal((2, 32768), dtype=BF16), ("__launch_bounds__(512, 1)",)
    ),
    "online softmax": Entry(
        softmax, with_nan_and_ties(67, 28_700, dtype=F64), ("f64 softmax1", "start +=")
    ),
    "split softmax": Entry(
        softmax, with_nan_and_ties(4, 50257), ("f32 softmax1",), 3, vectors=False
    ),
    "split variance": Entry(
        lambda x: (x + 100).var(), normal((70000,), dtype=F64), ("f64 variance2",), 2
    ),
    "split argmax": Entry(lambda x: x.max(1), with_nan_and_ties(4, 40000), ("f32 argmax0",), 2),
    "split argmin": Entry(
        lambda x: x.argmin(), whole(70000, dtype=torch.int32), ("i32 argmin0",), 2
    ),
    "split sum": Entry(F.mse_loss, normal((300, 1000), (300, 1000)), ("work_f32",), 2),
    "rows over two axes": Entry(
        batch_norm, lambda: [randn(4, 6, 8, 8), randn(6), torch.ones(6)], ("inout0",)
    ),
    "rows in place": Entry(running_total, normal((5, 600), (5,)), ("__syncthreads();",)),
    "one thread a column": Entry(lambda x: x.sum(0), normal((3, 2000)), ("block * 256 + thread",)),
    "columns": Entry(lambda x: x.softmax(1), normal((3, 96, 52)), ("discrete_reduce",)),
    "few columns": Entry(
        lambda x: x.amax(0), normal((900, 3)), ("discrete_reduce",), vectors=False
    ),
    "split columns": Entry(lambda x: x.sum(0), normal((3000, 136), dtype=BF16), ("work_f32",), 2),
    "split column norm": Entry(
        batch_norm, lambda: [randn(5000, 40), randn(40), torch.ones(40)], ("f32 variance2",), 4
    ),
    "mixed": Entry(layer_norm_backward, normal((70, 768), (70, 768), (768,)), ("column_sum",), 2),
    "mixed short rows": Entry(
        lambda x: (x.amax(0), x.sum(1)), normal((500, 16)), ("column_max",), 2
    ),
    "mixed long rows": Entry(lambda x: (x.sum(0), x.sum(1)), normal((3, 40000)), ("work_f32",), 3),
    "product by rows": Entry(
        lambda x, w, b: F.linear(x, w, b).relu(),
        normal((4, 512), (37, 512), (37,), dtype=BF16),
        ("load<8, true>", "block_reduce<64>"),
    ),
    "product of odd rows": Entry(
        torch.mv, normal((9, 131), (131,), dtype=F64), ("load_some<2, 2>", "shifted<2>")
    ),
    "bytes on both sides": Entry(
        lambda x, w: F.linear(x.float(), w.float()),
        lambda: [torch.randint(-9, 9, (n, 256), dtype=torch.int8) for n in (2, 12)],
        ("Pack<i8, 16>", "part < 2"),
    ),
    "product by columns": Entry(
        torch.mm, normal((3, 100), (100, 72), dtype=HALF), ("load<8, true>", "discrete_reduce")
    ),
    "split product": Entry(torch.mm, normal((2, 3000), (3000, 40)), ("work_f32", "totals0"), 2),
    "sibling products": Entry(
        gated, normal((1, 64), (10, 64), (10, 64)), ("Pack<f32, 4> totals0",)
    ),
    "int8 weights": Entry(int8_linear, quantised((1, 256), (12, 256), (12,)), ("Pack<i8, 4>",)),
    "int4 weights": Entry(
        int4_linear,
        quantised((1, 256), (12, 128), (12, 4), torch.uint8),
        ("Pack<u8, 4>", "load<8, true>"),
    ),
    "tiny products": Entry(torch.bmm, normal((99, 3, 3), (99, 3, 3)), ("multiply_add",), 1, False),
    "pairwise distances": Entry(distances, normal((19, 32), (21, 32)), ("Pack<f32, 16> totals0",)),
    "shallow product": Entry(
        lambda x, y: (x @ y.T).relu(),
        normal((40, 8), (130, 8), dtype=BF16),
        ("shared_tile",),
        vectors=False,  # Four lanes at a time, since they are widened to 16 bytes.
    ),
    "nearest centre": Entry(
        nearest, normal((70, 4), (300, 4)), ("points_f32", "f32 argmin0", "discrete_reduce<8, 32>")
    ),
    "split kernel sums": Entry(
        kernel_sums, normal((33, 3), (2100, 3), (2100, 2)), ("tile_dot1", "work_f32"), 2, False
    ),
    "pairs in both directions": Entry(
        soft_minima,
        normal((50, 2), (60, 2), dtype=F64),
        ("tile_softmax1", "tile_f64"),
        2,
        cpu_kernels=2,
    ),
    "scan in a warp": Entry(lambda x: x.softmax(1).cumsum(1), normal((70, 24)), ("warp_scan",)),
    "scan from the end": Entry(running_from_the_end, normal((3, 2048)), ("block_scan",)),
    "split scan": Entry(lambda x: x.cumsum(0), whole(140_000, dtype=F64), ("work_f64",), 3),
    "scan of columns": Entry(
        lambda x: x.cummax(0), with_nan_and_ties(40, 64), ("carry",), vectors=False
    ),
    "scatter": Entry(add_rows, rows_for(9, 40, 32, F64), ("break;",), sorts=True),
    "scatter in chunks": Entry(add_rows, rows_for(40, 1200, 32), ("work_f32",), 2, sorts=True),
    "max pool": Entry(pooled, normal((1, 3, 21, 40)), ("maximum(",), vectors=False),
    "gradient of a pool": Entry(
        pooling_gradient, normal((1, 2, 5, 20), (1, 2, 10, 40)), vectors=False
    ),
    "depthwise": Entry(depthwise, normal((1, 6, 9, 32), (32, 1, 3, 3), dtype=BF16), ("load<8,",)),
    "large window": Entry(depthwise, normal((1, 9, 9, 16), (16, 1, 7, 7)), ("discrete_reduce",)),
    "resampling": Entry(
        lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
        normal((2, 3, 40)),
        vectors=False,
    ),
    "stencil": Entry(stencil, normal((2, 10, 256))),
    "interior and borders": Entry(
        lambda x: F.pad(x, (0, 0, 1, 1), "reflect") * 2, normal((2, 40, 1024)), ("_section2",)
    ),
    **_several(
        [torch.bool, torch.uint8, torch.int16, torch.int64, F64],
        "rows",
        1,
        (5, 272),
        ("block_reduce",),
    ),
    **_several(
        [torch.bool, torch.int8, torch.int32, HALF], "columns", 0, (8, 40), ("discrete_reduce",)
    ),
}


def run(name, target):
    torch.manual_seed(0)
    entry = CORPUS[name]
    counts = {"kernels": 2, "aten": None} if entry.sorts and target != "cpu" else {"kernels": 1}
    counts |= {"kernels": entry.cpu_kernels} if target == "cpu" else {}
    check(entry.function, *entry.inputs(), target=target, scale=4, **counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", nargs="?", const="cuda:sm_90", metavar="TARGET")
    emulate = parser.parse_args().emulate
    if not (emulate or torch.cuda.is_available()):
        sys.exit("torch sees no GPU; use --emulate")
    for each in CORPUS:
        run(each, emulate or "gpu")
        print(each, "agrees with eager", flush=True)
