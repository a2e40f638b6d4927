import pytest

from aotpack.builder.graph import width_of
from aotpack.builder.passes.patterns import Call, Rule, Var, rewrite
from support.graphs import flattened, op_names

RELU = Call("activation", x=Var("x"), kind="relu")


def matches(pattern, function, **options):
    """What the pattern binds at each match, by the nodes' names."""
    found = []

    def record(graph, node, **bindings):
        found.append({key: getattr(value, "name", value) for key, value in bindings.items()})

    rewrite(flattened(function, a=4, b=4), [Rule(pattern, record)], **options)
    return found


def test_a_value_must_be_equal_and_a_var_takes_anything():
    assert matches(RELU, lambda a, b: (a.tanh(), b.relu())) == [{"x": "b"}]
    assert matches(Call("activation", kind=Var("k")), lambda a, b: a.tanh()) == [{"k": "tanh"}]


def test_a_commutative_op_matches_in_either_order():
    pattern = Call("add", x=RELU, other=Var("y"))
    assert matches(pattern, lambda a, b: a.relu() + b) == [{"x": "a", "y": "b"}]
    assert matches(pattern, lambda a, b: b + a.relu()) == [{"x": "a", "y": "b"}]


def test_a_name_that_comes_twice_binds_one_node():
    pattern = Call("mul", x=RELU, other=Var("x"))
    assert matches(pattern, lambda a, b: a.relu() * a) == [{"x": "a"}]
    assert matches(pattern, lambda a, b: a.relu() * b) == []


@pytest.mark.parametrize(("single_use", "count"), [(False, 1), (True, 0)])
def test_single_use_passes_over_a_value_that_is_also_an_output(single_use, count):
    pattern = Call("add", x=Call("activation", single_use=single_use))
    assert len(matches(pattern, lambda a, b: ((y := a.relu()) + b, y))) == count


def test_a_kept_op_matches_nowhere_in_a_pattern():
    assert matches(Call("add", x=RELU), lambda a, b: a.relu() + b, keep={"activation"}) == []


def test_a_replacement_is_seen_by_later_matches_and_what_it_replaced_is_gone():
    def one_relu(graph, node, x):
        return graph.add_op("activation", width_of(node), x=x, kind="relu")

    graph = flattened(lambda a: a.relu().relu().relu().tanh(), a=4)
    rewrite(graph, [Rule(Call("activation", x=RELU, kind="relu"), one_relu)])
    assert op_names(graph) == ["activation"] * 2
    assert [node.kwargs["kind"] for node in graph.calls()] == ["relu", "tanh"]
