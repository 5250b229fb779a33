"""Export through the public API, check the file, run it in ONNX Runtime, and compare with eager PyTorch."""

import contextvars
import copy
import io

import onnx
import onnxruntime
import pytest
import torch

import torch_onnx_legacy
from tests.scripting import compiled
from torch_onnx_legacy.pipeline.running import from_arrays
from torch_onnx_legacy.signature.structure import flatten

LEVELS = (onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL)
SCRIPT_SHORTFALLS = contextvars.ContextVar("script_shortfalls", default=None)
"""In the symbolics' tests, a list of the ways in which the test's models could not be checked as TorchScript."""


def randn(*shapes):
    """An argument tuple with one normally distributed tensor for each shape."""
    return tuple(torch.randn(shape) for shape in shapes)


def as_args(args):
    return args if isinstance(args, tuple) else (args,)


def session(model, level=LEVELS[0]):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, level
    return onnxruntime.InferenceSession(model, options)


def export(model, args, *others, opset=11, **options):
    """The checked `ModelProto`. Inputs are x0, x1, ...; an axis is dynamic if its size differs in one of `others`."""
    leaves = [flatten(as_args(example))[0] for example in (args, *others)]
    names = [f"x{index}" for index in range(len(leaves[0]))]
    axes = {
        name: {axis: f"{name}_{axis}" for axis, sizes in enumerate(zip(*(x.shape for x in xs))) if len(set(sizes)) > 1}
        for name, *xs in zip(names, *leaves)
        if isinstance(xs[0], torch.Tensor)
    }
    file = io.BytesIO()
    torch_onnx_legacy.export(
        model, as_args(args), file, **{"opset_version": opset, "input_names": names, "dynamic_axes": axes, **options}
    )
    proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    assert [(entry.domain, entry.version) for entry in proto.opset_import] == [("", opset)]
    return proto


def run(proto, args, level=LEVELS[0]):
    """The file's outputs as tensors, and sequences as lists of them. `proto` may also be a session."""
    runner = proto if hasattr(proto, "run") else session(proto.SerializeToString(), level)
    given = {f"x{index}": _array(leaf) for index, leaf in enumerate(flatten(as_args(args))[0])}
    return [from_arrays(x) for x in runner.run(None, {x.name: given[x.name] for x in runner.get_inputs()})]


def _plain(tensor):
    """As the file has it: a complex tensor in pairs, a quantized one as its integers."""
    if tensor.is_quantized:
        return tensor.int_repr()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _array(leaf):
    if isinstance(leaf, torch.Tensor):
        return _plain(leaf).detach().numpy()
    return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None).numpy()


def eager(model, args):
    """The flattened results of a copy of the model, in evaluation mode, on copies of the arguments."""
    leaves, structure = flatten(as_args(args))
    args = structure.fill(leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
    args, kwargs = (args[:-1], args[-1]) if args and isinstance(args[-1], dict) else (args, {})
    model = copy.deepcopy(model).eval() if isinstance(model, torch.nn.Module) else model
    with torch.no_grad():
        return [_plain(torch.as_tensor(leaf)) for leaf in flatten(model(*args, **kwargs))[0]]


def assert_matches_eager(model, args, *others, opset=11, rtol=1e-4, atol=1e-5, **options):
    """The file must give eager PyTorch's dtypes, shapes and values on `args` and on each of `others`.

    It runs with the runtime's optimizer off and on. Integers must be equal. Returns the `ModelProto`. In the
    symbolics' tests the same is then asked of the model as TorchScript: see tests/symbolics/conftest.py.
    """
    examples = args, *others
    proto = export(model, *examples, opset=opset, **options)
    _compare(proto, examples, [eager(model, example) for example in examples], rtol, atol)
    if (shortfalls := SCRIPT_SHORTFALLS.get()) is not None:
        shortfalls.extend(_assert_matches_scripted(model, examples, rtol, atol, {"opset": opset, **options}))
    return proto


def _assert_matches_scripted(model, examples, rtol, atol, options):
    """Compares with the scripted model's own results, which are not always Python's. Returns the shortfalls."""
    if (found := compiled(model, as_args(examples[0]))) is None:
        return ["does not compile"]
    scripted, lost = found
    try:
        with torch.jit.optimized_execution(False):
            expected = [eager(scripted, example) for example in examples]
    except (RuntimeError, torch.jit.Error):
        return ["does not run"]
    try:
        proto = export(scripted, *examples, **options)
    except torch_onnx_legacy.UnsupportedOperatorError as error:
        if "no sequences at this opset" not in str(error):
            raise
        proto = export(scripted, *examples, **options | {"opset": 11})  # A trace fixes the number of chunks.
    _compare(proto, examples, expected, rtol, atol)
    return [f"loses {lost} case{'s' * (lost > 1)}"] if lost else []


def _compare(proto, examples, expected, rtol, atol):
    for level in LEVELS:
        runner = session(proto.SerializeToString(), level)
        for example, wanted in zip(examples, expected):
            results = [
                (leaf, output.type.sequence_type.elem_type if isinstance(result, list) else output.type)
                for result, output in zip(run(runner, example), proto.graph.output)
                for leaf in flatten(result)[0]
            ]
            assert len(results) == len(wanted)
            for (result, declared), want in zip(results, wanted):
                tolerance = {"rtol": rtol, "atol": atol} if want.is_floating_point() else {"rtol": 0, "atol": 0}
                torch.testing.assert_close(result, want, equal_nan=True, check_stride=False, **tolerance)
                sizes = declared.tensor_type.shape.dim
                assert [
                    size.dim_value if size.HasField("dim_value") else n
                    for size, n in zip(sizes, want.shape, strict=True)
                ] == list(want.shape)


def assert_refused(model, args, *others, match, opset=11, **options):
    """The export must raise `UnsupportedOperatorError`, with a message that `match` finds. Returns the error."""
    with pytest.raises(torch_onnx_legacy.UnsupportedOperatorError, match=f"(?s){match}") as caught:
        export(model, args, *others, opset=opset, **options)
    assert "Its symbolic failed" not in str(caught.value)
    return caught.value


def guards_of(proto):
    return [node.name.removeprefix("guard:") for node in proto.graph.node if node.name.startswith("guard:")]


def assert_stops(proto, args, match=""):
    """A guard must be what stops the file, with the runtime's optimizer off and on."""
    for level in LEVELS:
        with pytest.raises(Exception, match=f"guard:{match}"):
            run(proto, args, level)


def op_types(proto):
    """The graph's operators in order, without its constants."""
    return [node.op_type for node in proto.graph.node if node.op_type != "Constant"]
