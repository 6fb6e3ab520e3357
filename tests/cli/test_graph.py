import ast
from xml.etree import ElementTree

import pygraphviz
import pytest

from fxfuse.passes import PASSES
from fxfuse.reports.text import escaped
from tests.cli.factories import MARKUP
from tests.cli.running import factory, fxfuse


def drawn(dot):
    """The lines of each node, as Graphviz renders them."""
    svg = ElementTree.fromstring(pygraphviz.AGraph(string=dot).draw(format="svg", prog="dot"))
    return [[text.text for text in node.findall("{*}text")] for node in svg.findall(".//{*}g[@class='node']")]


@pytest.mark.oldest
@pytest.mark.parametrize("name", PASSES)
def test_the_text_after_each_pass_is_python(name):
    text = fxfuse("graph", factory("block"), "--after", name).stdout
    code = ast.unparse(ast.parse(text))
    assert ": down.weight" in text
    assert code.count("aten.linear") == (0 if name == "clean-up" else 2)
    assert code.count("ops.fxfuse.matmul") == (2 if name in ("hand-over", "clean-up") else 0)


def test_dot_has_the_fused_ops_in_order(tmp_path):
    assert fxfuse("graph", factory("block"), "--output", tmp_path / "é a.dot").stdout == ""
    dot = (tmp_path / "é a.dot").read_text()
    assert [lines[0] for lines in drawn(dot)] == ["input.0", "1 · mlp", "2 · mlp", "returned"]
    assert sorted(pygraphviz.AGraph(string=dot).edges()) == [("n0", "n1"), ("n0", "n2"), ("n1", "n2"), ("n2", "n3")]


def test_after_the_grouping_dot_has_a_cluster_for_each_group():
    dot = fxfuse("graph", factory("block"), "--format", "dot", "--after", "group").stdout
    graph = pygraphviz.AGraph(string=dot)
    assert [len(cluster) for cluster in graph.subgraphs()] == [3, 3]


def test_a_module_named_like_markup_stays_text():
    dot = fxfuse("graph", factory("named_like_markup"), "--format", "dot", "--after", "group").stdout
    assert ["linear", escaped(MARKUP), "[2, 5, 16]"] in drawn(dot)
    text = fxfuse("graph", factory("named_like_markup")).stdout
    assert "alert" in text
    assert "alert" not in ast.unparse(ast.parse(text))


def test_each_side_of_a_graph_break_is_a_graph():
    assert fxfuse("graph", factory("branching")).stdout.count("def forward") == 2
