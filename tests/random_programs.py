"""Seeded programs of pointwise ops, views and reductions.

Values are small integers held as floats, so results are exact in any order of summation, and one
wrong element shows. `python tests/random_programs.py FIRST LAST [TARGET] [--dynamic]` runs a range.
"""

import math
import random
import sys

import torch
import torch.nn.functional as F
from harness import assert_same, compiled, fresh

SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 9, 12, 16, 17, 24, 40, 67, 130, 300]
LONG_SIZES = [128, 300, 1030, 2500, 9000, 40_000]
_LARGEST = 400_000
_EXACT = 2**14


def _shape(rng):
    is_long = rng.random() < 0.4
    while True:
        shape = [rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]))]
        if is_long:  # Far enough to be unrolled, tiled, threaded and split.
            shape[rng.randrange(len(shape))] = rng.choice(LONG_SIZES)
        if is_long * 20_000 <= math.prod(shape) <= (_LARGEST / 2 if is_long else 15_000):
            return shape


def _input(rng, shape):
    dtype = rng.choice([torch.float32] * 5 + [torch.float64, torch.int32, torch.int64])
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.25 else range(len(shape))
    padding = int(rng.random() < 0.15)
    x = torch.randint(-3, 4, [shape[k] + padding for k in order]).to(dtype)
    x = x[(slice(padding, None),) * len(shape)]
    return x.permute([list(order).index(k) for k in range(len(shape))])


def _step(rng, values):
    """Source for one more value."""
    name = rng.choice(list(values)[-3:] if rng.random() < 0.7 else list(values))
    x, other = values[name], rng.choice(list(values))
    dim = rng.randrange(max(x.dim(), 1))
    size = x.shape[dim] if x.dim() else 1
    dims = sorted(rng.sample(range(x.dim()), rng.randint(min(1, x.dim()), x.dim())))
    keep = rng.random() < 0.6
    factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    start = rng.randrange(size)
    pointwise = [
        f"{name} + {other}",
        f"{name} - {other}",
        f"{name} * {other}",
        f"torch.maximum({name}, {other})",
        f"torch.where({name} > 0, {other}, {name} - 1)",
        f"{name} * 2 - 1",
        f"{name}.abs()",
        f"{name}.clamp(-2, 3).bfloat16().float()",
        f"{name} - {name}.amax({dims}, keepdim=True)",
        f"{name} + {name}.sum({dim}, keepdim=True)",
    ]
    reductions = [
        *[f"{name}.sum({dims}, keepdim={keep})"] * 3,
        f"{name}.amin({dims}, keepdim={keep})",
        f"{name}.argmax({dim}, keepdim={keep})",
        f"({name} > 2).any({dim}, keepdim={keep}).int()",
    ]
    views = [
        f"{name}.permute({rng.sample(range(x.dim()), x.dim())})",
        f"{name}.transpose({dim}, -1).contiguous()",
        f"{name}.unflatten({dim}, ({factor}, -1))",
        f"{name}.flatten({dim})",
        f"{name}.reshape(-1, {factor})",
        f"{name}.reshape({list(x.shape)[::-1]})",
        f"{name}.unsqueeze({dim})",
        f"{name}.narrow({dim}, {start}, {rng.randint(1, size - start)})",
        f"{name}.select({dim}, {start})",
        f"{name}[..., {start % 2}::2]",
        f"{name}.unsqueeze(-1).expand({[*x.shape, 3]})",
    ]
    moves = [
        f"torch.cat([{name}, {other}], {dim})",
        f"torch.cat([-{name}, {name}], {dim})",
        f"torch.stack([{name}, {other}], {dim})",
        f"F.pad({name}, {[rng.randint(-1, 2) for _ in range(2 * (x.dim() - dim))]}, value=2)",
        f"{name}.flip({dims})",
        f"{name}.roll({rng.randint(-3, 3)}, {dim})",
        f"{name}.repeat({[rng.choice([1, 1, 2]) for _ in x.shape]})",
        f"{name}.tril({rng.randint(-1, 1)})",
        f"{name}.gather({dim}, {name}.abs().long().clamp(max={size - 1}))",
        f"{name}.index_select({dim}, {other}.flatten()[:9].abs().long().clamp(max={size - 1}))",
    ]
    return rng.choice(rng.choices([pointwise, reductions, views, moves], [8, 3, 4, 2])[0])


def program(seed):
    """Its source, which defines `f`, and its inputs."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = _shape(rng)
    shapes = [shape, shape, [n if rng.random() < 0.5 else 1 for n in shape][rng.randrange(2) :]]
    inputs = [_input(rng, each) for each in shapes]
    values = dict(zip("abc", fresh(inputs), strict=True))
    lines, length = ["def f(a, b, c):"], rng.randint(3, 14)
    while len(lines) <= length:
        try:
            source = _step(rng, values)
            result = eval(source, {"torch": torch, "F": F}, values)
        except (RuntimeError, IndexError, TypeError):
            continue  # Eager rejects it, as when shapes do not broadcast.
        if 0 < result.numel() <= _LARGEST and result.abs().max() <= _EXACT:
            values[f"v{len(lines)}"] = result
            lines.append(f"    v{len(lines)} = {source}")
    made = list(values)[3:]
    returned = {made[-1], *rng.sample(made, rng.randint(0, 3))}
    # Eager and tracing disagree on some strides, so only values are compared.
    results = [f"{name}.contiguous()" for name in sorted(returned)]
    fitting = [name for name in made if values[name].shape == inputs[0].shape]
    if fitting and rng.random() < 0.3:
        lines.append(f"    a.copy_({rng.choice(fitting)}.clone())")
    lines.append(f"    return {', '.join(results)}, b + 1")
    return "\n".join(lines), inputs


def check_seeds(seeds, target="cpu", dynamic=False):
    """All in one graph, which is quicker than a compile each, and exercises horizontal fusion."""
    functions, inputs = [], []
    for seed in seeds:
        source, arguments = program(seed)
        namespace = {"torch": torch, "F": F}
        exec(source, namespace)
        functions.append(namespace["f"])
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
            raise AssertionError(f"seed {seed}:\n{program(seed)[0]}\n{error}") from None


if __name__ == "__main__":
    first, last, *rest = sys.argv[1:]
    settings = next((a for a in rest if a != "--dynamic"), "cpu"), "--dynamic" in rest
    failures = 0
    for start in range(int(first), int(last), 10):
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
