"""Subgraphs, functions, sequences, shape arithmetic and other domains."""

import numpy as np
import pytest

from tests.importing.support import assert_converts, assert_same, converted, floats, model, op_types, results
from torch_onnx_legacy import InvalidArgumentError, UnsupportedOperatorError, convert

ROWS = [{"x": floats(2, 4)}, {"x": -floats(5, 4)}]
BRANCHES = """(float[n, 4] x) => (float[n, 4] y) {
  total = ReduceSum <keepdims = 0> (x) zero = Constant <value_float = 0.0> () c = GreaterOrEqual (total, zero)
  y = If (c) <then_branch = a () => (float[n, 4] p) { p = Gelu (x) },
              else_branch = b () => (float[n, 4] q) { q = Identity (x) }> }"""
LOOP = """(float[n, 4] x) => (float[m, 4] y, float[3, 4] sums) {
  trips = Constant <value_int = 3> () axes = Constant <value_ints = [0]> ()
  y, sums = Loop (trips, "", x) <body = b (int64 i, bool c, float[k, 4] v) => (bool d, float[l, 4] w, float[4] s) {
    d = Identity (c) t = Softmax <axis = 0> (v) w = Concat <axis = 0> (v, t)
    s = ReduceMean <keepdims = 0> (w, axes) }> }"""
SCAN = """(float[n, 4] x) => (float[n] y, float[n, 4] all) {
  first = Constant <value_int = 0> () start = Gather <axis = 1> (x, first)
  y, all = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [-1],
    scan_input_directions = [1], body = b (float[n] s, float[n] v) => (float[n] t, float[n] u) {
      h = HardSwish (s) t = Add (h, v) u = Mish (t) }> }"""


@pytest.mark.parametrize("opset", [9, 11, 21])
@pytest.mark.parametrize("graph", [BRANCHES, LOOP, SCAN])
def test_the_nodes_of_subgraphs_are_converted(graph, opset):
    assert_converts(model(20, graph), *ROWS, opset=opset)


@pytest.mark.parametrize(("graph", "avoided"), [(LOOP, "Loop"), (SCAN, "Scan")])
def test_a_loop_that_the_file_may_not_have_is_unrolled(graph, avoided):
    assert avoided not in op_types(assert_converts(model(20, graph), *ROWS, avoid_ops=[avoided]))


def test_a_branch_on_a_size_goes_when_the_size_is_fixed():
    original = model(
        18,
        """(float[n, k] x) => (float[?] y) {
        s = Shape <start = 1> (x) one = Constant <value_ints = [1]> () c = Equal (s, one)
        y = If (c) <then_branch = a () => (float[n] p) { p = Squeeze (x, one) },
                    else_branch = b () => (float[n] q) { q = ReduceMax <keepdims = 0> (x, one) }> }""",
    )
    assert "If" in op_types(assert_converts(original, {"x": floats(3, 1)}, {"x": floats(3, 2)}))
    assert op_types(assert_converts(original, {"x": floats(3, 1)}, input_shapes={"k": 1})) == ["Squeeze"]


def test_operators_work_on_a_tensor_of_unknown_rank():
    original = model(
        18,
        """(float[] x) => (float[1] y) { last = Constant <value_ints = [-1]> () a = Softmax (x) b = Unsqueeze (a, last)
        c = Squeeze (b, last) d = LayerNormalization (c, w) e = ReduceMax (d, last) f = Shape <start = -2> (e)
        g = Cast <to = 1> (f) h = ReduceSum <keepdims = 0> (g) i = ReduceSum <keepdims = 0> (e) j = Add (h, i)
        y = Unsqueeze (j, last) }""",
        w=floats(4),
    )
    proto = convert(original).model_proto  # The checker wants a shape for every input.
    for feed in ({"x": floats(3, 4)}, {"x": floats(2, 5, 4)}):
        assert_same(results(proto, feed), results(original, feed), 1e-4)


def test_local_functions_are_inlined_with_their_attributes():
    functions = """<domain: "local", opset_import: ["": 18]> Inner <alpha: float = 0.5, axis> (a) => (b)
        { t = LeakyRelu <alpha: float = @alpha> (a) [soft] b = Softmax <axis: int = @axis> (t) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer <axis> (a) => (b, c)
        { [inner] b = local.Inner <axis: int = @axis> (a) c = local.Inner <alpha = 0.1> (a) }"""
    graph = "(float[n, 4] x) => (float[n, 4] y, float[n, 4] z) { [call] y, z = local.Outer <axis = 0> (x) }"
    proto = assert_converts(model(18, graph, functions=functions), *ROWS)
    assert not proto.functions and "call/inner/soft" in [node.name for node in proto.graph.node]


def test_a_function_that_calls_itself_is_an_error():
    functions = '<domain: "local", opset_import: ["": 18, "local": 1]> F (a) => (b) { b = local.F (a) }'
    with pytest.raises(InvalidArgumentError, match="calls itself"):
        converted(model(18, "(float[4] x) => (float[4] y) { y = local.F (x) }", functions=functions))


def test_a_sequence_of_a_known_length_needs_no_sequence_operator():
    graph = """(float[n, 4] x) => (float[4, n] y) {
      s = SplitToSequence <axis = 1, keepdims = 0> (x) i = Constant <value_int = -1> () last = SequenceAt (s, i)
      t = SequenceErase (s) first = Constant <value_int = 0> () u = SequenceInsert (t, last, first)
      v = SequenceMap (u) <body = b (float[n] a) => (float[n] c) { c = Tanh (a) }>
      w = ConcatFromSequence <axis = 0, new_axis = 1> (v) o = Optional (w) y = OptionalGetElement (o) }"""
    assert_converts(model(18, graph), *ROWS, opset=9)


def test_other_sequences_stay():
    graph = """(float[n, 4] x, seq(float[?, 4]) given) => (seq(float[?, 4]) rows, float[m, 4] y) {
      rows = SplitToSequence (x) more = SequenceInsert (given, x) y = ConcatFromSequence <axis = 0> (more) }"""
    assert_converts(model(18, graph), {"x": floats(3, 4), "given": [floats(1, 4), floats(2, 4)]})


def test_a_loop_carries_a_sequence_from_opset_13():
    graph = """(float[n, 4] x, int64 trips) => (float[m, 4] y) { empty = SequenceEmpty ()
      full = Loop (trips, "", empty) <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
        d = Identity (c) k = CastLike (i, x) v = Add (x, k) t = SequenceInsert (s, v) }>
      y = ConcatFromSequence <axis = 0> (full) }"""
    assert_converts(model(18, graph), {"x": floats(2, 4), "trips": np.array(3)}, opset=13)
    with pytest.raises(UnsupportedOperatorError, match="opset_version=13"):
        converted(model(18, graph))
    assert_converts(model(18, graph.replace(", int64 trips", ""), trips=3), *ROWS)


HEADS = """(float[batch, length, 8] x, float[batch, length] mask) => (float[batch, 2, length, 4] y) {
  s = Shape (x) i = Constant <value_ints = [0, 1]> () lead = Gather (s, i) two = Constant <value_ints = [2]> ()
  width = Shape <start = -1> (x) each = Div (width, two) t = Concat <axis = 0> (lead, two, each)
  r = Reshape <allowzero = 1> (x, t) p = Transpose <perm = [0, 2, 1, 3]> (r)
  m = Shape (mask) ones = ConstantOfShape <value = float[1] {1}> (m) k = Trilu (ones) w = Mul (mask, k)
  axes = Constant <value_ints = [1, 3]> () u = Unsqueeze (w, axes) y = Mul (p, u) }"""


def test_shape_arithmetic_follows_dynamic_axes_and_empty_ones():
    feeds = [{"x": floats(b, n, 8), "mask": floats(b, n)} for b, n in ((2, 3), (1, 5), (2, 0))]
    assert_converts(model(18, HEADS), *feeds)


@pytest.mark.parametrize("shapes", [{"x": [2, 3, 8], "mask": (2, 3)}, {"batch": 2, "length": 3}])
def test_input_shapes_fold_the_shape_arithmetic_away(shapes):
    proto = assert_converts(model(18, HEADS), {"x": floats(2, 3, 8), "mask": floats(2, 3)}, input_shapes=shapes)
    assert len(op_types(proto)) == 5 and set(op_types(proto)) <= {"Reshape", "Transpose", "Mul", "Unsqueeze"}
    assert [size.dim_value for size in proto.graph.output[0].type.tensor_type.shape.dim] == [2, 2, 3, 4]


def test_nodes_in_any_order_and_an_input_that_is_an_output():
    original = model(18, "(float[n, 4] x) => (float[n, 4] y, float[n, 4] x) { y = Mish (t) t = Neg (x) }")
    assert_converts(original, *ROWS)


def test_nodes_of_other_domains_are_kept():
    graph = """(float[n, 4] x) => (float[n, 4] y) <float[n, 4] b> {
      a = Gelu (x) [mine] b, "" = local.Warp <mode = "fast", table = float[2] {1, 2}, sizes = [1, 2]> (a, "", x)
      y = Mish (b) }"""
    original = model(20, graph)
    original.opset_import[2].version = 3
    proto = converted(original)
    [old], [new] = ([node for node in x.graph.node if node.domain] for x in (original, proto))
    assert new == old and ("local", 3) in [(entry.domain, entry.version) for entry in proto.opset_import]


def test_strings_and_maps_pass_through():
    graph = """(float[n, 2] x) => (string[n, 1] label, seq(map(string, float)) scores) {
      p = Softmax (x) scores = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (p)
      best = ArgMax <axis = 1, keepdims = 0, select_last_index = 1> (p) name = Gather (names, best)
      axes = Constant <value_ints = [-1]> () label = Unsqueeze (name, axes) }"""
    assert_converts(model(18, graph, names=np.array(["no", "yes"], object)), {"x": floats(3, 2)})


@pytest.mark.parametrize("opset", [9, 11, 14])
def test_a_computed_shape_may_hold_zeros_or_a_minus_one(opset):
    graph = "(float[n, m] x, int64[3] s) => (float[a, b, c] y) { y = Reshape <allowzero = 1> (x, s) }"
    cases = [((4, 6), (2, 3, 4)), ((4, 6), (2, -1, 4)), ((4, 0), (0, 3, 0)), ((0, 6), (5, 0, 1)), ((0, 6), (2, -1, 3))]
    assert_converts(model(20, graph), *({"x": floats(*x), "s": np.array(s)} for x, s in cases), opset=opset)


def test_a_size_that_is_not_followed_beside_a_minus_one():
    graph = """(float[n, m] x) => (float[a, b, 2] y) {
        rows = Shape <end = 1> (x) fewer = Sub (rows, two) half = Div (fewer, two) a = Add (half, one)
        s = Concat <axis = 0> (a, rest) y = Reshape <allowzero = 1> (x, s) }"""
    original = model(20, graph, one=[1], two=[2], rest=[-1, 2])
    assert op_types(assert_converts(original, {"x": floats(6, 4)})).count("Reshape") == 1
