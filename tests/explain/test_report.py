import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from harness import check, kernels_in, randn

import torchfuse

HOSTILE = "a*/\n\"'<script>alert(1)</script>"


def block(x, w):
    y = F.layer_norm(x, (32,)).sin()
    return (y @ w + y).msort()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_table_has_kernels_fallbacks_and_refusals_with_their_lines():
    text = str(torchfuse.explain(block, fuse_products=False)(randn(50, 32), randn(32, 32)))
    assert "Kernels: 2, moving 32 kB where eager moves" in text
    assert "sort: there is no rule for it" in text
    assert "sin with add: another op must run between them" in text
    assert f"test_report.py:{block.__code__.co_firstlineno + 2}: return (y @ w + y).msort()" in text


def test_it_covers_every_graph_and_the_backward_pass_in_launch_order():
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.softmax(0)

    report = torchfuse.explain(function)(randn(40, grad=True))
    ops = ["sin", "_softmax", "_softmax_backward_data", "cos"]
    assert [
        any(f".{op}." in each for each in k.ops) for op, k in zip(ops, report.kernels, strict=True)
    ] == [True] * 4


def printing(x):
    print("here")
    return x.cos()


def test_graph_breaks_have_their_reasons_and_lines(tmp_path):
    def function(x):
        torch._dynamo.graph_break()
        if x.sum() > 100:
            return x
        for _ in range(2):
            x = printing(x.sin())
        return x

    report = torchfuse.explain(function)(randn(4))
    found = [(each.source_line.partition(": ")[2], each.reason) for each in report.graph_breaks]
    assert [line for line, _ in found] == [
        "torch._dynamo.graph_break()",
        "if x.sum() > 100:",
        'print("here")',
    ]
    assert "graph_break" in found[0][1] and "branching" in found[1][1] and "print" in found[2][1]
    assert not any("Hint" in reason or "File" in reason or "\n" in reason for _, reason in found)
    assert "Graph breaks: 3." in str(report) and "if x.sum() > 100:" in str(report)
    assert all(reason in Page(report._page()).text for _, reason in found)
    assert torchfuse.explain(torch.sin)(randn(4)).graph_breaks == []


def test_the_text_has_the_costliest_few_and_the_page_has_all():
    def function(*xs):
        ops = torch.msort, torch.median, torch.linalg.inv, torch.histc, torch.matrix_exp
        return [op(x.sin()) * 2 for op, x in zip(ops, xs, strict=True)]

    report = torchfuse.explain(function)(*(randn(n, n) for n in (2, 4, 64, 32, 8)))
    text = str(report)
    left = text.partition("Left to ATen\n")[2].splitlines()
    assert [line.split()[1] for line in left[:7:2]] == [
        "linalg_inv_ex:",
        "histc:",
        "linalg_matrix_exp:",
        "more",
    ]
    assert "/" not in text and max(map(len, text.splitlines())) <= 100
    shares = [int(line.partition("%")[0]) for line in text.splitlines() if "%" in line]
    assert shares[:8] == sorted(shares[:8], reverse=True) and abs(sum(shares) - 100) < 5
    assert "sort:" not in text and "sort: there is no rule" in Page(report._page()).text
    assert __file__ in report._page()


def test_it_may_be_asked_more_often_than_dynamo_recompiles():
    for size in range(2, 13):
        [kernel] = torchfuse.explain(lambda x: x + 1)(randn(size)).kernels
        assert kernel.bytes_moved == 8 * size


def test_it_reports_a_function_that_is_compiled_and_leaves_it_so():
    def function(x):
        return x + 1

    class Doubling(torch.nn.Module):
        def forward(self, x):
            return x * 2

    module, x = Doubling(), randn(8)
    module.compile(backend="torchfuse")
    for each in (module, torch.compile(function, backend="torchfuse")):
        assert len(torchfuse.explain(each)(x).kernels) == 1
        assert kernels_in(lambda each=each: each(x)) == 1


def test_zeros_without_memory_reach_no_kernel():
    zeros = torch._efficientzerotensor(8)
    assert not torchfuse.explain(lambda x, y: x + y, measure=True)(zeros, randn(8)).kernels


def test_a_cpu_source_compiles_alone():
    [kernel] = torchfuse.explain(torch.softmax)(randn(4, 40), 1).kernels
    command = ["c++", "-std=c++17", "-fsyntax-only", "-Wno-psabi", "-x", "c++", "-"]
    subprocess.run(command, input=kernel.source, text=True, check=True)


def test_a_box_names_the_op_that_stands_for_its_kernel(tmp_path):
    report = torchfuse.explain(lambda x: x.sin().cos().exp().tanh().relu().sum(1))(randn(9, 40))
    report.save(tmp_path / "plan.html")
    assert ">sum, sin, cos, exp, tan…<" in (tmp_path / "plan.html").read_text("utf-8")


def test_a_name_has_the_op_that_stands_for_its_kernel():
    [kernel] = torchfuse.explain(lambda x: (x.neg().exp().sin() + 1).abs().sum(1))(
        randn(8, 8)
    ).kernels
    assert kernel.name.startswith("neg_exp_sin_sum_")


def test_a_pair_that_is_refused_twice_takes_one_remark():
    report = torchfuse.explain(lambda x, w: (x @ w).softmax(1))(randn(40, 2048), randn(2048, 64))
    [refusal] = report.refusals
    report.refusals.append(replace(refusal, reason="slower", code="chain_is_slower"))
    assert "2  mm with softmax: they reduce different axes; slower\n" in str(report)


def test_the_page_is_offline_and_draws_every_unit(tmp_path):
    report = torchfuse.explain(block, fuse_products=False)(randn(50, 32, grad=True), randn(32, 32))
    report.save(tmp_path / "plan é.html")
    page = Page((tmp_path / "plan é.html").read_text("utf-8"))
    assert not [tag for tag in page.tags if {"src", "href"} & set(tag[1])]
    assert sum(tag == "rect" for tag, _ in page.tags) == len(report.kernels) + len(report.fallbacks)
    assert all(k.body.strip() in page.text and k.steps[-1] in page.text for k in report.kernels)
    [(tag, frame)] = Page(report._repr_html_()).tags
    assert (tag, Page(frame["srcdoc"]).tags) == ("iframe", page.tags)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_hostile_names_stay_text(target, tmp_path):
    namespace = {}
    exec(compile("def f(m, x): return (m(x) + 1).msort()", HOSTILE, "exec"), namespace)
    model = torch.nn.Sequential()
    model.add_module(HOSTILE, torch.nn.LayerNorm(8))
    function = lambda x: namespace["f"](model, x)
    with torch.no_grad():
        check(function, randn(3, 8), target=target, aten=None)
        report = torchfuse.explain(function, target=target)(randn(3, 8))
    assert "script" not in report.kernels[0].source
    report.save(tmp_path / "plan.html")
    page = Page((tmp_path / "plan.html").read_text("utf-8"))
    assert "<script>alert(1)" in page.text
    assert sum(tag == "script" for tag, _ in page.tags) == 1
