"""The compiler's stages: what each prints, what single passes do, and what the verifiers refuse."""

from dataclasses import replace

import pytest
from support import ranker

import miniflow as mf
from miniflow import layers as L
from miniflow.compiler import pipeline, printer
from miniflow.compiler.dead_code import drop_dead_code
from miniflow.compiler.fusion import fuse, group_singly
from miniflow.compiler.nodes import Call, Copy, Group, Launch, Wave, ungrouped
from miniflow.jit import printer as tree_printer


def stages(program, fetches, **options):
    return list(pipeline.stages(program, fetches, mf.backends.find("cpu"), pipeline.Options(**options)))


def dense_after(stage, **options):
    """The graph of `tanh(x @ w + b)` after a stage."""
    with mf.Program() as program:
        out = L.fc(mf.data("x", [-1, 17]), 33, "tanh")
    return dict(stages(program, [out], **options))[stage]


def op_types(nodes):
    return [node.operation.type for node in ungrouped(nodes) if isinstance(node, Launch)]


def test_explain_shows_every_stage():
    with mf.Program() as program:
        out = L.fc(mf.data("x", [-1, 17]), 33, "tanh")
    executor = mf.Executor()
    sections = f"\n\n{executor.explain(program, out)}".split("\n\n## ")[1:]
    shown = dict(section.split("\n\n", 1) for section in sections)
    passes = {name for name, _ in stages(program, [out])} | {"drop_dead_code again"}
    assert shown.keys() == passes | {"bodies", "loops", "code"}
    for name, text in shown.items():
        assert executor.explain(program, out, name) == text
    assert all(shown[name].splitlines()[-1].startswith("return ") for name in passes)
    signs = {"declare": "launch multiply_rows", "fuse": "group by blocks", "gather_waves": "wave:"}
    signs |= {"bodies": "multiply_rows", "loops": "routine0", "code": "define "}
    assert [name for name, sign in signs.items() if sign not in shown[name]] == []
    assert not executor.scope


def test_explain_suggests_a_stage():
    program, loss = ranker()
    with pytest.raises(mf.MiniflowError, match=r"'fused'.*'fuse'"):
        mf.Executor().explain(program, loss, "fused")


@pytest.mark.parametrize(
    "options", [{}, {"fuse": False}, {"check_bounds": True}, {"check_nan": True}], ids=str
)
def test_every_pass_keeps_a_training_step_well_formed(options):
    program, loss = ranker(optimizer=mf.optimizer.Adagrad)
    graphs = [graph for _, graph in stages(program, [loss], **options)]
    for graph in graphs:
        printer.verify(graph)
    assert op_types(graphs[0].nodes) and not op_types(graphs[-1].nodes) and printer.routines(graphs[-1])


def test_dead_code_goes_with_all_that_only_it_needs():
    with mf.Program() as program:
        x = mf.data("x", [-1, 8])
        kept, other = L.tanh(L.relu(x)), L.sigmoid(L.exp(x)) + x
    graph = dict(stages(program, [kept, other]))["declare"]
    launches = [node for node in graph.nodes if isinstance(node, Launch)]
    graph = replace(graph, nodes=launches[:-1], results=graph.results[:1])  # without the last sum
    assert op_types(graph.nodes) == ["relu", "tanh", "exp", "sigmoid"]
    printer.verify(pruned := drop_dead_code(graph))
    assert op_types(pruned.nodes) == ["relu", "tanh"]


def test_fusion_groups_a_product_with_its_bias_and_activation():
    def groups(graph):
        printer.verify(graph)
        return [op_types([node]) for node in graph.nodes if isinstance(node, Group)]

    graph = dense_after("hoist_preparations")
    assert groups(fuse(graph)) == [["matmul"], ["matmul", "elementwise_add", "tanh"]]  # the first packs w
    assert groups(group_singly(graph)) == [["matmul"], ["matmul"], ["elementwise_add"], ["tanh"]]


def assert_refused(graph, nodes, message):
    printer.verify(graph)
    with pytest.raises(AssertionError, match=message):
        printer.verify(graph.with_nodes(nodes))


def test_verify_refuses_a_read_before_the_write():
    graph = dense_after("declare")
    assert_refused(graph, graph.nodes[::-1], "read before it is written")


def test_verify_refuses_a_write_to_a_feed():
    graph = dense_after("declare")
    fed = next(tensor for tensor in graph.tensors.values() if tensor.storage.kind == "feed")
    assert_refused(graph, [*graph.nodes, Copy(fed, fed, None)], "an input is written")


def test_verify_refuses_a_private_value_outside_its_group():
    graph = dense_after("mark_private")
    reader = Call(print, (), [*graph.nodes[-1].private], [], None)
    assert_refused(graph, [*graph.nodes, reader], "private value is used outside")


def test_verify_refuses_dependent_tasks_in_one_wave():
    graph = dense_after("gather_waves")
    tasks = [task for node in graph.nodes if isinstance(node, Wave) for task in node.tasks]
    assert_refused(graph, [Wave(tasks)], "depend on each other")


def test_verify_refuses_what_can_fail_once_state_is_written():
    program, loss = ranker()
    graph = stages(program, [loss])[-1][1]
    assert_refused(graph, [*graph.nodes, Call(print, (), [], [], None)], "the commit can fail")


def test_a_routine_needs_its_parameters_declared():
    *_, routine = printer.routines(dense_after("gather_waves"))
    tree_printer.verify(routine)
    with pytest.raises(AssertionError, match=r"has no value yet|needs a declared buffer"):
        tree_printer.verify(replace(routine, parameters=[]))
