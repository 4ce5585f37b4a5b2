"""Seeded programs of pointwise ops, views, reductions, matrix products, scans and scatters.

Values are small integers held as floats, so results are exact in any order of summation, and one
wrong element shows. `python tests/random_programs.py FIRST LAST [TARGET]` runs a range.
"""

import argparse
import math
import random
import sys

import random_scans
import torch
from harness import assert_same, compiled, fresh

from benchmarks.generator import REFUSALS, evaluate, function_of, step

SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 9, 12, 16, 17, 24, 40, 67, 130, 300]
LONG_SIZES = [128, 300, 1030, 2500, 9000, 40_000]
_LARGEST = 400_000
_EXACT = 2**14
#: The rows, depths and columns that reach each schedule of a product.
PRODUCT_SIZES = {
    "tiny": ([1, 2, 3, 4, 7], [1, 2, 3, 4, 8], [1, 2, 3, 5, 70, 300]),
    "few rows": ([1, 1, 2, 3, 5, 8, 11], [32, 67, 128, 259, 1030], [1, 6, 17, 64, 130, 1030]),
    "tiles": ([13, 24, 40, 67, 130], [5, 16, 33, 64, 130], [9, 16, 24, 67, 130, 420]),
    "blocks of depth": ([13, 32, 50], [800, 1030, 1600], [12, 40, 67]),
    "split depth": ([1, 2, 5, 20], [9000, 17_000], [1, 3, 8, 20]),
}
_MOST_MULTIPLICATIONS = 8_000_000


def _shape(rng):
    is_long = rng.random() < 0.4
    while True:
        shape = [rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]))]
        if is_long:  # Far enough to be unrolled, tiled, threaded and split.
            shape[rng.randrange(len(shape))] = rng.choice(LONG_SIZES)
        if is_long * 20_000 <= math.prod(shape) <= (_LARGEST / 2 if is_long else 15_000):
            return shape


def _input(rng, shape, dtype=None):
    dtype = dtype or rng.choice([torch.float32] * 5 + [torch.float64, torch.int32, torch.int64])
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.25 else range(len(shape))
    padding = int(rng.random() < 0.15)
    x = torch.randint(-3, 4, [shape[k] + padding for k in order]).to(dtype)
    x = x[(slice(padding, None),) * len(shape)]
    return x.permute([list(order).index(k) for k in range(len(shape))])


def _weight(rng, shape, dtype, new):
    """Source for an operand of that shape, made of `new` inputs by a random prologue."""
    dim = rng.randrange(len(shape))
    size = shape[dim]

    def resized(n, dtype=dtype):
        return new([*shape[:dim], n, *shape[dim + 1 :]], dtype)

    def nibbles(join):
        packed = resized(size // 2, torch.int8)
        return f"{join.format(f'[{packed} & 3, {packed} >> 1]')}.to({dtype})"

    first = rng.randint(0, size)
    prologues = [
        *[lambda: resized(size)] * 6,
        lambda: f"{resized(size, rng.choice([torch.int8, torch.bfloat16]))}.to({dtype})",
        lambda: f"({resized(size)} * {resized(1)})",
        lambda: f"({resized(size)} - 1).abs()",
        lambda: f"{resized(1)}.expand({shape})",
        lambda: f"{resized(size)}.flip({dim})",
        lambda: f"{resized(size * 2)}.chunk(2, {dim})[{rng.randrange(2)}]",
        lambda: f"torch.cat([{resized(first)}, {resized(size - first)}], {dim})",
    ]
    if size % 2 == 0:
        prologues += [
            lambda: nibbles(f"torch.cat({{}}, {dim})"),
            lambda: nibbles(f"torch.stack({{}}, {dim + 1}).flatten({dim}, {dim + 1})"),
        ]
    return rng.choice(prologues)()


def _product(rng, values, name, columns, new):
    """Source for a product of that value."""
    x, other = values[name], rng.choice(list(values))
    *outer, depth = x.shape
    batch, flat, rows = outer[:-1], f"{name}.reshape(-1, {depth})", math.prod(outer)
    if x.numel() * columns > _MOST_MULTIPLICATIONS:
        columns = rng.randint(1, 9)

    def w(*shape):
        return _weight(rng, list(shape), x.dtype, new)

    def linear():
        return f"F.linear({name}, {w(columns, depth)}, {rng.choice([None, w(columns)])})"

    def pairs():
        return f"{name}.unsqueeze(-2) - {w(columns, depth)}"

    def narrow(source):
        return f"{source}.clamp(-4, 4).bfloat16()"

    scales = f"beta={rng.choice([0, 1, -2])}, alpha={rng.choice([1, 1, -1, 2])}"
    bias = rng.choice([[columns], [rows, columns], [rows, 1]])
    products = [
        *[linear] * 4,
        *[lambda: f"{name} @ {w(depth, columns)}"] * 3,
        lambda: f"{name} @ {w(*batch, depth, columns)}",
        lambda: f"{name} @ {w(*batch, columns, depth)}.mT",
        lambda: f"{w(columns, depth)} @ {name}.mT",
        lambda: f"{name} @ {w(depth)}",
        lambda: f"torch.addmm({w(*bias)}, {flat}, {w(depth, columns)}, {scales})",
        lambda: f"torch.einsum('...k,hjk->j...h', {name}, {w(2, columns, depth)})",
        lambda: f"torch.einsum('...ik,...kj->ji', {name}, {w(*batch, depth, columns)})",
        lambda: f"{linear()}.relu() * {linear()}",
        lambda: f"({narrow(name)} @ {narrow(w(depth, columns))}).float()",
        lambda: f"({name}.unsqueeze(-1) * {w(depth, columns)}).sum(-2)",
        lambda: f"({pairs()}).abs().{rng.choice(['sum', 'amax', 'amin'])}(-1)",
    ]
    if rows * max(rows, depth) <= _LARGEST and depth * depth <= _LARGEST:
        products += [
            lambda: f"{name} @ {rng.choice([name, other])}.mT",
            lambda: f"{name}.mT @ {rng.choice([name, other])}",
        ]
    return rng.choice(products)()


def _epilogue(rng, values, new):
    name = list(values)[-1]
    x = values[name]
    first, second = (f"{name}.chunk(2, -1)[{k}]" for k in range(2))
    even, odd = (f"{name}[..., {k}::2]" for k in range(2))
    epilogues = [
        lambda: f"{name}.relu()",
        lambda: f"{name}.clamp(-3, 3)",
        lambda: f"{name} + {new(x.shape[rng.randrange(x.dim()) :], x.dtype)}",
        lambda: f"{first}.sign() * {second}",
        lambda: f"{name} * 2 + torch.cat([-{second}, {first}], -1)",
        lambda: f"torch.stack([{even} - {odd}, {even} + {odd}], -1).flatten(-2)",
    ]
    return rng.choice(epilogues)()


def _without_products(rng):
    shape = _shape(rng)
    shapes = [shape, shape, [n if rng.random() < 0.5 else 1 for n in shape][rng.randrange(2) :]]
    inputs = {name: _input(rng, each) for name, each in zip("abc", shapes, strict=True)}
    return inputs, [lambda values, new: step(rng, values)] * rng.randint(3, 14)


def _with_products(rng):
    rows, depths, columns = rng.choice(list(PRODUCT_SIZES.values()))
    shape = [rng.choice(rows), rng.choice(depths)]
    batches = [n for n in (2, 3, 70, 300) if n * math.prod(shape) <= 20_000]
    shape = [rng.choice(batches), *shape] if batches and rng.random() < 0.4 else shape
    dtype = rng.choice([torch.float32] * 6 + [torch.float64, torch.int32, torch.int64])
    inputs = {name: _input(rng, shape, dtype) for name in "ba"}

    def anything(values, new):
        return step(rng, values)

    def product(values, new):
        name = rng.choice([*list(values)[-1:] * 2, *values])
        return _product(rng, values, name, rng.choice(columns), new)

    def epilogue(values, new):
        return _epilogue(rng, values, new) if list(values.values())[-1].dim() else "a"

    steps = [anything] * rng.choice([0, 0, 1, 2])
    for _ in range(rng.choice([1, 1, 2, 3])):
        steps += [product, *rng.choices([epilogue, anything], k=rng.randint(0, 3))]
    return inputs, steps


def _with_scans(rng):
    inputs, [anything, *_] = _without_products(rng)

    def scan_or_scatter(values, new):
        name = rng.choice([*list(values)[-1:] * 2, *values])
        if rng.random() < 0.5 or not values[name].dim():
            return random_scans.scan(rng, name, values[name])
        return random_scans.scatter(rng, name, values[name], new)

    steps = [scan_or_scatter] * rng.randint(1, 3) + [anything] * rng.randint(1, 6)
    return inputs, rng.sample(steps, len(steps))


def program(seed, products=False, scans=False):
    """Its source, which defines `f`, and its inputs."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kind = _with_products if products else _with_scans if scans else _without_products
    inputs, steps = kind(rng)
    values, lines, made, weights = fresh(inputs), [], [], {}

    def new(shape, dtype=None):
        """Names one more input: a random one, or the tensor that is given in place of a shape."""
        name = f"w{len(inputs) + len(weights)}"
        weights[name] = _input(rng, shape, dtype) if dtype else shape
        return name

    while len(made) < len(steps):
        weights.clear()
        try:
            source = steps[len(made)](values, new)
            result = evaluate(source, values | fresh(weights), _LARGEST)
        except REFUSALS:
            continue
        if result.abs().max() <= _EXACT:
            made.append(f"v{len(made) + 1}")
            values[made[-1]] = result
            inputs |= weights
            lines.append(f"    {made[-1]} = {source}")
    returned = {made[-1], *rng.sample(made, min(len(made), rng.randint(0, 1 if products else 3)))}
    # Eager and tracing disagree on some strides, so only values are compared.
    results = [f"{name}.contiguous()" for name in sorted(returned)]
    fitting = [name for name in made if values[name].shape == inputs["a"].shape]
    if fitting and rng.random() < 0.3:
        lines.append(f"    a.copy_({rng.choice(fitting)}.clone())")
    lines.append(f"    return {', '.join(results)}, b + 1")
    return "\n".join([f"def f({', '.join(inputs)}):", *lines]), list(inputs.values())


def check_seeds(seeds, target="cpu", dynamic=False, products=False, scans=False):
    """All in one graph, which is quicker than a compile each, and exercises horizontal fusion."""
    functions, inputs = [], []
    for seed in seeds:
        source, arguments = program(seed, products, scans)
        functions.append(function_of(source))
        inputs.append(arguments)

    def together(inputs):
        return [f(*arguments) for f, arguments in zip(functions, inputs)]  # noqa: B905

    ours, theirs = fresh(inputs, target), fresh(inputs, target)
    run = compiled(together, target, dynamic)
    with torch.profiler.profile(acc_events=True) as trace:
        got = run(ours)
    assert any(event.name.startswith("torchfuse::") for event in trace.events())
    for seed, *sides in zip(seeds, got, ours, together(theirs), theirs, strict=True):
        try:
            assert_same(sides[:2], sides[2:], scale=0.1)
        except AssertionError as error:
            source, _ = program(seed, products, scans)
            raise AssertionError(f"seed {seed}:\n{source}\n{error}") from None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("target", nargs="?", default="cpu")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--products", action="store_true")
    parser.add_argument("--scans", action="store_true", help="with scans and scatters")
    given = parser.parse_intermixed_args()
    settings = given.target, given.dynamic, given.products, given.scans
    failures = 0
    for start in range(given.first, given.last, 10):
        try:
            check_seeds(range(start, start + 10), *settings)
        except Exception:
            for seed in range(start, start + 10):
                try:
                    check_seeds([seed], *settings)
                except Exception as error:
                    failures += 1
                    print(
                        f"--- seed {seed}: {type(error).__name__}: {str(error)[:1500]}", flush=True
                    )
            print(f"seeds {start} to {start + 9} failed", flush=True)
    sys.exit(failures and f"{failures} programs failed")
