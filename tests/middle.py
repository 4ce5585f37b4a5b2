"""Ways to look at sections and schedules without compiling them."""

import itertools
import math
import operator
from collections import Counter, defaultdict
from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torchfuse.frontend.lower import lower
from torchfuse.fusion.planner import plan
from torchfuse.ir.index import Clamp, Mirror, Quotient, Residue, Sum
from torchfuse.ir.scalar import Const, Load, Reduction
from torchfuse.kernel.build import build_kernel
from torchfuse.kernel.size_class import SizeClass
from torchfuse.options import Options
from torchfuse.schedule import schedule
from torchfuse.schedule.statements import (
    For,
    If,
    Let,
    MovePack,
    Relay,
    RunCopy,
    Transpose,
    Vector,
    Write,
    every,
)
from torchfuse.targets import CPU_TARGETS, parse_target

CPU, GPU = CPU_TARGETS["AVX2"], parse_target("cuda:sm_90")


def plan_of(function, *inputs, target=CPU, mode="fake", **options):
    module = make_fx(torch.func.functionalize(function), tracing_mode=mode)(*inputs)
    targets = {torch.device("cpu"): target}
    return plan(lower(module, targets), Options(**options), targets)


def kernel_of(function, *shapes, dtype=torch.float32, **settings):
    fused = plan_of(function, *(torch.empty(shape, dtype=dtype) for shape in shapes), **settings)
    [partition] = fused.partitions
    return build_kernel(fused.graph, partition, {}, None)[0]


def section_of(function, *shapes, **settings):
    [section] = kernel_of(function, *shapes, **settings).sections
    return section


def schedule_of(function, *shapes, target, **settings):
    return schedule(kernel_of(function, *shapes, target=target, **settings), target, SizeClass({}))


def statements(scheduled, kind, stage=0):
    functions = scheduled.stages[stage].functions
    return [s for function in functions for s in every(function.body) if isinstance(s, kind)]


def extents(axes):
    return [each.extent for each in axes]


def index_at(index, point):
    match index:
        case int():
            return index
        case Sum(terms):
            return sum(n * math.prod(index_at(a, point) for a in atoms) for atoms, n in terms)
        case Quotient(a, b):
            return index_at(a, point) // index_at(b, point)
        case Residue(a, b):
            return index_at(a, point) % index_at(b, point)
        case Clamp(a, last):
            return max(0, min(index_at(a, point), index_at(last, point)))
        case Mirror(a, last):
            return index_at(last, point) - abs(index_at(last, point) - abs(index_at(a, point)))
    return point[index]


_OPS = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "exp_nonpositive": math.exp, "sum": sum, "max": max, "peak": max,
    "multiply_add": lambda a, b, c: a * b + c,
}  # fmt: skip


def interpret(sections, **inputs):
    """Runs sections one after the other, and gives each buffer as a dict by offset."""
    memory = defaultdict(
        dict, {n: dict(enumerate(x.flatten().tolist())) for n, x in inputs.items()}
    )

    def points(section, axes, point):
        for values in itertools.product(*map(range, extents(axes))):
            inner = point | dict(zip(axes, values, strict=True))
            edges = [(at, end) for at, end in section.limits if at.axes <= inner.keys()]
            if all(index_at(at, inner) < index_at(end, inner) for at, end in edges):
                yield inner

    def value(section, term, point):
        match term:
            case Const():
                return term.value
            case Load(buffer, offset):
                return memory[buffer.name][index_at(offset, point)]
            case Reduction(op, (element,), over, kept):
                inside = points(section, over, {each: point[each] for each in kept})
                return _OPS[op](value(section, element, each) for each in inside)
        return _OPS[term.op](*(value(section, each, point) for each in term.args))

    for section in sections:
        for store in section.stores:
            for point in points(section, [a for a in section.axes if a in store.axes], {}):
                result = value(section, store.value, point)
                memory[store.buffer.name][index_at(store.offset, point)] = result
    return memory


def executed(body, point, lanes=None):
    """Each simple statement, once for each point at which some thread or lane runs it."""

    def at(index):
        return index_at(index, point)

    def holds(below):
        return at(below.index) < at(below.limit)

    for statement in body:
        match statement:
            case For(axis, inner, _, start, stop, step):
                for i in range(at(start), at(axis.extent if stop is None else stop), step):
                    yield from executed(inner, point | {axis: i}, lanes)
            case Let(axis, index, inner, when):
                value = at(index) if not when or holds(when) else 0
                yield from executed(inner, point | {axis: value}, lanes)
            case Vector(axis, start, inner, count):
                for lane in range(lanes if count is None else min(lanes, at(count))):
                    yield from executed(inner, point | {axis: at(start) + lane}, lanes)
            case If(conditions, inner):
                if all(map(holds, conditions)):
                    yield from executed(inner, point, lanes)
            case _:
                yield statement, point


def is_first(point, name):
    """Whether every axis of that name is at 0."""
    return not any(point[each] for each in point if each.name == name)


def elements_written(scheduled):
    """How often each offset of each of the caller's buffers is stored to."""
    counts = defaultdict(Counter)
    for function in (each for stage in scheduled.stages for each in stage.functions):
        lanes = function.lanes and function.lanes.extent
        for statement, point in executed(function.body, {}, lanes):
            at = partial(index_at, point=point)
            match statement:
                case Write(stores):
                    for store in stores:
                        counts[store.buffer.name][at(store.offset)] += 1
                case MovePack(pack, buffer, offset, is_store=True):
                    width = pack.at[-1].extent
                    first, stop = map(at, statement.lanes or (0, width))
                    lanes_moved = range(max(first, 0), min(stop, width))
                    counts[buffer.name].update(at(offset) + lane for lane in lanes_moved)
                case Relay(pack, buffer, offset, count, _, conditions):
                    if all(at(each.index) < at(each.limit) for each in conditions):
                        lanes_moved = range(min(at(count), pack.at[-1].extent))
                        counts[buffer.name].update(at(offset) + lane for lane in lanes_moved)
                case RunCopy(buffer, _, True, _, start, length) if is_first(point, "thread"):
                    counts[buffer.name].update(range(at(start), at(start) + at(length)))
                case Transpose(is_store=True) if is_first(point, "thread"):
                    start, stride = at(statement.start), at(statement.stride)
                    cells = itertools.product(
                        range(at(statement.rows)), range(at(statement.columns))
                    )
                    counts[statement.buffer.name].update(start + r + c * stride for r, c in cells)
    return {name: each for name, each in counts.items() if name.startswith("out")}
