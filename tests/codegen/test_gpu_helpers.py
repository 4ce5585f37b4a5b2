"""The GPU headers, under hand-written kernels: run in the emulator, and compiled for real."""

import math
import re
import struct
from contextlib import nullcontext

import pytest
import torch

from torchfuse.codegen.expressions import Dialect
from torchfuse.codegen.headers import on_demand
from torchfuse.codegen.printer import combiner
from torchfuse.codegen.spelling import literal, state_type
from torchfuse.codegen.unit import prelude
from torchfuse.errors import CompilerError
from torchfuse.ir.reducers import identity_of
from torchfuse.ir.scalar import Reduction, const
from torchfuse.runtime import emulator
from torchfuse.runtime.cache import KernelCache
from torchfuse.runtime.rtc import compile_gpu
from torchfuse.targets import GPU_TARGETS

DTYPES = {
    "bool": torch.bool, "i8": torch.int8, "u8": torch.uint8, "i16": torch.int16,
    "i32": torch.int32, "i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16,
    "f32": torch.float32, "f64": torch.float64,
}  # fmt: skip
INTEGERS = ["i8", "u8", "i16", "i32", "i64"]
FLOATS = ["f32", "f64"]
BLOCK = 256
BAD_INDEX, ZERO_DIVISOR = 1, 2


def unit(kernels, warp):
    target = GPU_TARGETS["cuda:sm_90" if warp == 32 else "hip:gfx942"]
    return "\n".join([prelude(target), on_demand(["tiles.h"], target), *kernels.values()])


def kernel(name, parameters, body, **aliases):
    """`S`, `T` and the like in the parameters and the body stand for the given types."""
    text = f"({parameters}) {{\n  const int thread = blockIdx.x * {BLOCK} + threadIdx.x;{body}\n}}"
    for alias, spelling in aliases.items():
        text = re.sub(rf"\b{alias}\b", spelling, text)
    return {name: f'extern "C" __global__ void __launch_bounds__({BLOCK}) {name}{text}'}


def cpp(dtype):
    return dtype if dtype == "bool" else f"tf::{dtype}"


def run(launch, grid, *arguments):
    words = [a if isinstance(a, int) else a.data_ptr() for a in arguments]
    ranges = [(a.data_ptr(), a.nbytes) for a in arguments if not isinstance(a, int)]
    return launch(grid, BLOCK, struct.pack(f"{len(words)}q", *words), ranges)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    cache = KernelCache(tmp_path_factory.mktemp("cache"))
    return lambda kernels, warp=32: emulator.load(unit(kernels, warp), list(kernels), cache)


@pytest.fixture(params=[nullcontext, emulator.reversed_threads], ids=["forward", "reversed"])
def order(request):
    with request.param():
        yield


# Reductions

REDUCERS = [
    *((name, dtype) for name in ["Sum", "Prod"] for dtype in INTEGERS + FLOATS),
    *((name, dtype) for name in ["And", "Or"] for dtype in ["bool", *INTEGERS]),
    *(
        (name, dtype)
        for name in ["Max", "Min", "ArgMax", "ArgMin"]
        for dtype in ["bool", *INTEGERS, *FLOATS]
    ),
    *((name, dtype) for name in ["Variance", "Softmax"] for dtype in FLOATS),
]
ELEMENTS = {
    "ArgMax": "{x, index}", "ArgMin": "{x, index}", "Variance": "{x, 0, 1}", "Softmax": "{x, 1}",
}  # fmt: skip
#: Each call, and the (threads in a group, distance between them) that it reduces over.
METHODS = {
    "warp_reduce<8>(own, combine)": (8, 1),
    "block_reduce<128>(own, shared, combine)": (128, 1),
    "discrete_reduce<4, 64>(own, shared, combine)": (64, 4),
}
EDGE_METHODS = {
    "warp_reduce<1>(own, combine)": (1, 1),
    "warp_reduce<32>(own, combine)": (32, 1),
    "block_reduce<256>(own, shared, combine)": (256, 1),
    "discrete_reduce<1, 256>(own, shared, combine)": (256, 1),
    "discrete_reduce<32, 8>(own, shared, combine)": (8, 32),
    "discrete_reduce<128, 2>(own, shared, combine)": (2, 128),
    "discrete_reduce<256, 1>(own, shared, combine)": (1, 256),
}


def methods_of(reducer, dtype):
    return EDGE_METHODS | METHODS if (reducer, dtype) == ("Variance", "f32") else METHODS


def reduce_kernel(reducer, dtype):
    """Each thread folds two elements; then the methods run back to back on one shared buffer."""
    own, fields = DTYPES[dtype], len(ELEMENTS.get(reducer, "x").split())
    dtypes = [own, torch.int64] if "Arg" in reducer else [own] * fields
    fold = Reduction(reducer.lower(), tuple(const(0, each) for each in dtypes), (), ())
    body = f"""
  using State = decltype(tf::nothing_{reducer}_{dtype}());
  __shared__ State shared[{BLOCK}];
  const auto combine = tf::combine_{reducer}_{dtype}();
  const State nothing = tf::nothing_{reducer}_{dtype}();
  State own = nothing, all;
  for (int index = 2 * thread; index < 2 * thread + 2; ++index) {{
    const T x = tf::read(in + index);
    own = combine(own, State({ELEMENTS.get(reducer, "x")}));
  }}
  own = combine(own, combine(nothing, nothing));"""
    # As in a generated kernel, these stand in the helpers' namespace.
    declared = f"""namespace tf {{
TF_INLINE auto combine_{reducer}_{dtype}() {{
  return {combiner(fold.op, dtypes, Dialect(True, "i32"))};
}}
TF_INLINE {state_type(dtypes)} nothing_{reducer}_{dtype}() {{
  return {{{", ".join(map(literal, identity_of(fold)))}}};
}}
}}
"""
    for row, call in enumerate(methods_of(reducer, dtype)):
        body += f"\n  all = tf::{call};"
        if reducer in ELEMENTS:
            body += f"\n  tf::write(firsts + {row} * threads + thread, all.first);"
            body += f"\n  tf::write(seconds + {row} * threads + thread, all.second);"
        else:
            body += f"\n  tf::write(firsts + {row} * threads + thread, all);"
    parameters = "const T* in, T* firsts, tf::f64* seconds, tf::i64 threads"
    [(name, text)] = kernel(f"{reducer}_{dtype}", parameters, body, T=cpp(dtype)).items()
    return {name: declared + text}


def reduce_kernels(reducers):
    return {name: text for case in reducers for name, text in reduce_kernel(*case).items()}


def reduce_input(reducer, dtype):
    """One block's elements to a row: plain ones, then ties, extremes and non-finite values."""
    generator = torch.Generator().manual_seed(0)
    shape = (8, 2 * BLOCK)
    noise = torch.randn(shape, generator=generator, dtype=torch.float64)
    if dtype == torch.bool:
        return noise > torch.linspace(-4, 4, 8)[:, None]
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        x = torch.randint(limits.min, limits.max, shape, generator=generator, dtype=dtype)
        x[0], x[1], x[2], x[3] = limits.min, limits.max, x[2] % 3, x[3] | 1
        x[4], x[5] = noise[4] > 2.5, ~(noise[5] > 2.5).to(dtype)
        return x
    x = (1 + noise / 100 if reducer == "Prod" else noise).to(dtype)
    x[1] = x[1].round()
    x[2, [5, 9, 300]] = math.nan
    x[3, [2, 301]] = math.inf
    x[4, :200] = x[5] = -math.inf
    if reducer != "Prod":
        x[6] += 1000
        x[7] = torch.finfo(dtype).min / 1024
    return x


def reduce_reference(reducer, x, indices):
    """The state's first and second fields, over the last axis."""
    exact = x.double() if x.is_floating_point() else x
    if reducer in ("ArgMax", "ArgMin"):
        ordered = x.byte() if x.dtype == torch.bool else x
        at = getattr(ordered, reducer.lower())(-1, keepdim=True)
        return x.gather(-1, at)[..., 0], indices.gather(-1, at)[..., 0]
    if reducer == "Variance":
        variance, mean = torch.var_mean(exact, -1, correction=0)
        return mean, variance * x.shape[-1]
    if reducer == "Softmax":
        return x.amax(-1), (exact - x.amax(-1, keepdim=True)).exp().sum(-1)
    if reducer in ("And", "Or"):
        while x.shape[-1] > 1:
            x = getattr(torch, f"bitwise_{reducer.lower()}")(*x.chunk(2, -1))
        return x[..., 0], None
    function = {"Sum": torch.sum, "Prod": torch.prod, "Max": torch.amax, "Min": torch.amin}
    return function[reducer](exact, -1), None


def grouped(per_thread, size, distance):
    """(group, position among the interleaved groups, the values of the group's threads)."""
    return per_thread.reshape(-1, size, distance, per_thread.shape[-1]).transpose(1, 2).flatten(2)


def agreed_value(per_thread, size, distance):
    """Each group's value, whose bits all its threads must hold."""
    values = grouped(per_thread, size, distance).contiguous()
    bits = values.view(torch.uint8).unflatten(-1, (size, -1))
    assert (bits == bits[:, :, :1]).all()
    return values[..., 0]


def assert_state_close(reducer, first, second, want_first, want_second):
    tolerance = {torch.float32: 2e-5, torch.float64: 1e-12}.get(first.dtype, 0)
    if "Max" in reducer or "Min" in reducer:
        tolerance = 0
    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    if reducer == "Variance":  # Torch's mean of infinities depends on their order too.
        first, want_first = (mean[~want_second.isnan()] for mean in (first, want_first))
    torch.testing.assert_close(first, want_first.to(first.dtype), **close)
    if reducer == "Softmax":
        assert second[first == -math.inf].isfinite().all()
        second, want_second = (total[first != -math.inf] for total in (second, want_second))
    if reducer == "Variance":  # Partial means near 1000 are rounded.
        close["atol"] = 100 * tolerance
    if want_second is not None:
        torch.testing.assert_close(second, want_second.double(), **close)


@pytest.fixture(scope="module", params=[32, 64])
def reductions(request, build):
    return build(reduce_kernels(REDUCERS), request.param)


@pytest.mark.parametrize(("reducer", "dtype"), REDUCERS)
def test_reduction_matches_torch_in_every_thread(reductions, order, reducer, dtype):
    x = reduce_input(reducer, DTYPES[dtype]).view(-1, 2)
    methods = methods_of(reducer, dtype)
    firsts = torch.zeros(len(methods), len(x), 1, dtype=x.dtype)
    seconds = torch.zeros(firsts.shape, dtype=torch.float64)
    run(reductions[f"{reducer}_{dtype}"], len(x) // BLOCK, x, firsts, seconds, len(x))

    indices = torch.arange(x.numel()).view(-1, 2)
    for first, second, group in zip(firsts, seconds, methods.values(), strict=True):
        state = agreed_value(first, *group), agreed_value(second, *group)
        expected = reduce_reference(reducer, grouped(x, *group), grouped(indices, *group))
        assert_state_close(reducer, *state, *expected)


def test_threads_agree_on_the_sign_of_a_zero_maximum(reductions, order):
    x = torch.tensor([0.0, 0.0, -0.0, -0.0]).repeat(BLOCK // 2)
    maxima = torch.ones(len(METHODS), BLOCK)
    run(reductions["Max_f32"], 1, x, maxima, 0, BLOCK)
    assert_same(maxima, torch.zeros_like(maxima))
    assert not maxima[:2].signbit().any()


# Math

UNARY = [
    "abs", "floor", "ceil", "trunc", "round", "sqrt", "signbit", "exp", "exp2", "expm1", "log",
    "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh",
    "asinh", "acosh", "atanh", "erf", "erfc", "lgamma", "sigmoid",
]  # fmt: skip
BINARY = ["copysign", "fmod", "pow", "hypot", "atan2", "nextafter", "maximum", "minimum"]
MATH = {
    **{f"{name}(x)": lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY},
    **{f"{name}(x, y)": getattr(torch, name) for name in BINARY},
    "exp_nonpositive(-tf::abs(x))": lambda x, y: (-x.abs()).exp(),
    "normal_cdf(x)": lambda x, y: torch.special.ndtr(x),
    "fma(x, y, y)": lambda x, y: x * y + y,
    "infinity<T>()": lambda x, y: torch.full_like(x, math.inf),
    "nan<T>()": lambda x, y: torch.full_like(x, math.nan),
}


def math_kernel(dtype):
    body = "\n  const T x = tf::read(xs + thread), y = tf::read(ys + thread);"
    for row, call in enumerate(MATH):
        body += f"\n  tf::write(out + {row * BLOCK} + thread, tf::{call});"
    return kernel(f"math_{dtype}", "const T* xs, const T* ys, T* out", body, T=cpp(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_math_matches_torch(build, dtype):
    values = [0.0, -0.0, 0.3, -0.7, 0.5, 1, -1, 1.5, 2.5, -2.5, 7.1, -30, 1e-20]
    values = torch.tensor([*values, math.inf, -math.inf, math.nan], dtype=DTYPES[dtype])
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    out = x.new_zeros(len(MATH), BLOCK)
    run(build(math_kernel(dtype))[f"math_{dtype}"], 1, x, y, out)
    eps = torch.finfo(x.dtype).eps
    for actual, (call, reference) in zip(out, MATH.items(), strict=True):
        slack = 0 if call.startswith("nextafter") else 4 * eps
        torch.testing.assert_close(
            actual, reference(x, y).to(x.dtype), rtol=slack, atol=slack, equal_nan=True, msg=call
        )


# Memory

PACKS = [(dtype, 16 // DTYPES[dtype].itemsize) for dtype in DTYPES]
PACKS += [("bool", 1), ("u8", 2), ("i8", 4), ("u8", 8), ("f16", 2), ("bf16", 4), ("f32", 2)]
PACKS += [("bf16", 16), ("f32", 8), ("i64", 16)]


def reverse_kernel(dtype, lanes, aligned):
    body = f"""
  const auto pack = tf::load<{lanes}, ALIGNED>(in + thread * {lanes});
  tf::Pack<S, {lanes}> result;
#pragma unroll
  for (int lane = 0; lane < {lanes}; ++lane)
    result[lane] = tf::narrow<S>(tf::widen(pack[{lanes} - 1 - lane]));
  tf::store<ALIGNED>(out + thread * {lanes}, result);"""
    name = f"reverse_{dtype}_{lanes}_{aligned}"
    parameters = "const S* __restrict__ in, S* __restrict__ out"
    return kernel(name, parameters, body, S=cpp(dtype), ALIGNED=str(aligned).lower())


def rounding_kernel(dtype):
    body = """
  const tf::f32 rounded = tf::round_to<S>(tf::read(in + thread));
  tf::write(wide + thread, rounded);
  tf::write(out + thread, rounded);"""
    return kernel(f"round_{dtype}", "const tf::f32* in, tf::f32* wide, S* out", body, S=cpp(dtype))


def tile_kernel(dtype):
    """Through a tile whose 24 x 40 cells are no multiple of the block."""
    body = f"""
  __shared__ S tile[24 * 45];
  using Shape = tf::Tile<24, 40, 45, 4, 4>;
  tf::tile_in<Shape, {BLOCK}, 1, true>(tile, in, 0, rows + 3, rows, columns, 0);
  for (int cell = thread; cell < rows * columns; cell += {BLOCK}) {{
    S& slot = tile[cell / columns * 45 + cell % columns + cell % columns / 32 * 4];
    tf::write(transposed + cell, tf::widen(slot));
    slot = tf::narrow<S>(cell / columns);
  }}
  tf::tile_out<Shape, {BLOCK}, 1, true>(tile, out, 0, rows + 1, rows, columns);"""
    parameters = "const S* in, S* transposed, S* out, tf::i64 rows, tf::i64 columns"
    return kernel(f"tile_{dtype}", parameters, body, S=cpp(dtype))


MEMORY_KERNELS = kernel(
    "checked",
    "const tf::i64* table, tf::i64* out, tf::i64 index, tf::i64 size, tf::i64 divisor",
    """
  const tf::i64 entry = tf::read(table + tf::check_index(index, size));
  if (thread == 0) tf::write(out, tf::quotient(entry, tf::check_divisor(divisor)));""",
)
for case in PACKS:
    MEMORY_KERNELS |= reverse_kernel(*case, True) | reverse_kernel(*case, False)
MEMORY_KERNELS |= rounding_kernel("f16") | rounding_kernel("bf16")
MEMORY_KERNELS |= tile_kernel("bf16") | tile_kernel("f64")


@pytest.fixture(scope="module")
def memory(build):
    return build(MEMORY_KERNELS)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize(("dtype", "lanes"), PACKS)
def test_packs_keep_their_lanes(memory, dtype, lanes, aligned):
    start = 0 if aligned else 1
    x = torch.randint(0, 2 if dtype == "bool" else 100, (start + BLOCK * lanes,)).to(DTYPES[dtype])
    x, out = x[start:], torch.zeros_like(x)[start:]
    run(memory[f"reverse_{dtype}_{lanes}_{aligned}"], 1, x, out)
    assert_same(out.view(-1, lanes), x.view(-1, lanes).flip(1))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_rounding_at_every_value_and_around_every_tie(memory, dtype):
    values = torch.arange(2**16).short().view(DTYPES[dtype]).float().view(torch.int32)
    tie = 2**12 if dtype == "f16" else 2**15
    x = torch.cat([values + step for step in (0, tie - 1, tie, tie + 1)]).view(torch.float32)
    x = torch.cat([x, torch.arange(4096) * 2.0**-26])  # the ties between subnormal halves
    wide, out = torch.zeros_like(x), torch.zeros_like(x, dtype=DTYPES[dtype])
    run(memory[f"round_{dtype}"], len(x) // BLOCK, x, wide, out)
    assert_same(out, x.to(out.dtype))
    assert_same(wide, out.float())
    assert_same(wide.signbit()[~x.isnan()], x.signbit()[~x.isnan()])


@pytest.mark.parametrize("dtype", ["bf16", "f64"])
@pytest.mark.parametrize(("rows", "columns"), [(24, 40), (7, 33), (1, 1)])
def test_tiles_transpose_and_touch_nothing_else(memory, order, dtype, rows, columns):
    x = torch.randn(columns, rows + 3).to(DTYPES[dtype])
    transposed, out = x.new_zeros(rows, columns), x.new_full((columns, rows + 1), -1)
    run(memory[f"tile_{dtype}"], 1, x.flatten()[:-3], transposed, out, rows, columns)
    assert_same(transposed, x[:, :rows].T)
    assert out.tolist() == [[*range(rows), -1]] * columns


@pytest.mark.parametrize(
    ("index", "size", "divisor", "status", "result"),
    [
        (2, 3, 2, 0, 15),
        (3, 3, 2, BAD_INDEX, 5),
        (-1, 3, 2, BAD_INDEX, 5),
        (0, 0, 2, BAD_INDEX, -1),
        (1, 3, 0, ZERO_DIVISOR, 0),
    ],
)
def test_checks_set_the_status(memory, index, size, divisor, status, result):
    table, out = torch.tensor([10, 20, 30])[:size], torch.tensor([-1])
    assert run(memory["checked"], 1, table, out, index, size, divisor) == status
    assert out.item() == result


# The vendors' compilers

#: Every reducer, and every dtype through a shuffle, in far less time than their product takes.
SOME_REDUCERS = [
    ("Sum", "i8"), ("Sum", "f32"), ("Prod", "i64"), ("And", "bool"), ("Or", "u8"), ("Max", "f32"),
    ("Min", "i16"), ("ArgMax", "f32"), ("ArgMin", "i32"), ("Variance", "f32"), ("Variance", "f64"),
    ("Softmax", "f32"), ("Softmax", "f64"),
]  # fmt: skip
CORPUS = reduce_kernels(SOME_REDUCERS) | MEMORY_KERNELS


def compile_for(target_name, kernels):
    target = GPU_TARGETS[target_name]
    return compile_gpu(unit(kernels, target.warp_size), target)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_nvrtc_keeps_to_registers_and_uses_the_widest_accesses(nvrtc, arch):
    binary = compile_for(f"cuda:{arch}", CORPUS)
    assert "warning" not in binary.log
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", binary.log) == [
        ("0", "0")
    ] * len(CORPUS)
    entries = {text.split("(")[0]: text for text in binary.ptx.split(".entry ")[1:]}
    for dtype, lanes in PACKS:
        total = lanes * DTYPES[dtype].itemsize
        for access in "ld", "st":
            pattern = rf"{access}\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)"
            found = re.findall(pattern, entries[f"reverse_{dtype}_{lanes}_True"])
            widths = [int(count or 1) * int(bits) // 8 for count, bits in found]
            assert widths == [min(total, 16)] * max(total // 16, 1), (dtype, lanes, access)
    assert "__assertfail" in entries["checked"]


def test_nvrtc_keeps_a_16_bit_row_packed_between_sweeps(nvrtc):
    body = """
  __shared__ tf::f32 shared[32];
  tf::Pack<S, 8> row[8];
  tf::f32 sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) row[i] = tf::load<8, true>(in + (i * 256 + thread) * 8);
#pragma unroll
  for (int i = 0; i < 64; ++i) sum += tf::widen(row[i / 8][i % 8]);
  sum = tf::block_reduce<256>(sum, shared, [](auto a, auto b) { return a + b; });
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    S& lane = row[i / 8][i % 8];
    lane = tf::narrow<S>(tf::round_to<S>(tf::widen(lane) * sum));
    if (i % 8 == 7) tf::store<true>(out + (i / 8 * 256 + thread) * 8, row[i / 8]);
  }"""
    row = kernel("row", "const S* __restrict__ in, S* __restrict__ out", body, S="tf::bf16")
    [registers] = re.findall(r"Used (\d+) registers", compile_for("cuda:sm_90", row).log)
    assert int(registers) <= 64  # what the widened row would take alone


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_hiprtc_keeps_to_registers(hiprtc, arch):
    log = compile_for(f"hip:{arch}", CORPUS).log
    assert re.findall(r"ScratchSize \[bytes/lane\]: (\d+)", log) == ["0"] * len(CORPUS)


@pytest.mark.parametrize(
    ("compiler", "target"), [("nvrtc", "cuda:sm_90"), ("hiprtc", "hip:gfx942")]
)
def test_the_vendors_have_every_math_function(request, compiler, target):
    request.getfixturevalue(compiler)
    code = compile_for(target, math_kernel("f32") | math_kernel("f64")).code
    assert b"math_f32" in code
    assert b"math_f64" in code


def test_hiprtc_refuses_text_for_another_wave_size(hiprtc):
    with pytest.raises(CompilerError, match="another wave size"):
        compile_gpu(unit({}, 32), GPU_TARGETS["hip:gfx942"])
