"""The commands and their flags."""

import argparse
from typing import Any, NoReturn

from torch_onnx_legacy.cli.text import PROGRAM
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.version import __version__

_TARGET = "a name that `targets` lists, or the path of a TOML profile"

_FROZEN_HELP = "only warn if Python code fixes a value or a size"
_FINITE_HELP = "leave out the nodes that only keep NaN and infinity as PyTorch has them"
_STATE_HELP = "carry what the model keeps between calls as inputs and outputs; --no-state exports its first call"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # A new flag would change what an abbreviation means.

    def error(self, message: str) -> NoReturn:
        raise InvalidArgumentError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        description="Export PyTorch models to ONNX at the opset you ask for.",
        epilog="The exit status is 1 for a refusal, a mismatch or a finding, and 2 for bad input.",
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    _add_export_flags(command("export", "export a model to an ONNX file"))
    _add_convert_flags(command("convert", "take an ONNX file to another opset or to a target"))
    check = command("check", "list what a target cannot run in any exporter's file")
    check.add_argument("file")
    check.add_argument("--target", required=True, help=_TARGET)
    inspect = command("inspect", "show a file's opset, inputs, outputs, operators and weight sizes")
    inspect.add_argument("file")
    inspect.add_argument("--json", action="store_true", help="print JSON, with every weight")
    ops = command("ops", "list the PyTorch operators that export at an opset")
    ops.add_argument("pattern", nargs="?", default="", help="part of a name, or a pattern such as '*pool?d'")
    ops.add_argument("--opset", type=int, metavar="N", help="default: 11")
    command("targets", "list the runtimes that --target knows")
    run = command("run", "run a Python script with torch.onnx.export sent here")
    run.add_argument("-m", dest="module", action="store_true", help="the script is a module's name")
    run.add_argument("--target", help=_TARGET)
    run.add_argument("--assume-finite", action="store_true", help=_FINITE_HELP)
    run.add_argument("--allow-frozen-values", action="store_true", help=_FROZEN_HELP)
    run.add_argument("--state", action=argparse.BooleanOptionalAction, help=_STATE_HELP)
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script, and then its own arguments")
    return parser


def _add_precision_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a smaller file, which is not exact").add_argument
    add("--precision", choices=("float32", "float16", "int8-weights", "int4-weights", "int8"), help="default: float32")
    add("--calibration", metavar="FOLDER", help="typical inputs as .npy or .npz files, which int8 needs")


def _add_convert_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="any exporter's ONNX file")
    add("-o", "--output", required=True, metavar="FILE", help="the file to write, which may be the model's own")
    add("--opset", type=int, metavar="N", help="default: the target's highest, and 11 without one")
    add("--target", help=_TARGET)
    add("--avoid", action="append", default=[], metavar="OP,...", help="ONNX operators that the file must not have")
    add(
        "--input",
        action="append",
        default=[],
        metavar="SPEC",
        help='fix an input\'s sizes, as in "x[1,3,224,224]" or "x[1,3,?,?]", or those of a named axis, as in "batch=1"',
    )
    add("--assume-finite", action="store_true", help=_FINITE_HELP)
    add(
        "--keep-initializers-as-inputs",
        action=argparse.BooleanOptionalAction,
        help="whether weights that are also inputs stay so; by default they do, unless there is a target",
    )
    add("--metadata", action="append", default=[], metavar="KEY=VALUE", help="text to add to the file")
    add("--external-data", action="store_true", help="write the weights to FILE.data")
    add("--quantization", choices=("qdq", "qoperator"), default="qdq", help="the form of --precision int8")
    _add_precision_flags(parser)
    add("--verbose", action="store_true", help="print the graph")
    add("--verify", action="store_true", help="compare with the old file, and write nothing on a mismatch")
    add("--runtime", metavar="PYTHON", help="verify in the runtime of another Python")
    add("--rtol", type=float, help="verify with this relative tolerance")
    add("--atol", type=float, help="verify with this absolute tolerance")


def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        help="a transformers or timm model's folder, or its name on the Hub; "
        "or package.module:name or file.py:name: a module, or a class or function that makes one; or a .pt2 file; "
        "or a TorchScript archive, which is a program, so take it from trusted sources only",
    )
    add("-o", "--output", required=True, metavar="FILE", help="the file to write; for a model by name, the folder")
    add("--weights", metavar="FILE", help="safetensors, torch.save or an index of shards; its code is never run")
    add("--meta", action="store_true", help="build the model without weights, and stream those of --weights")
    add(
        "--input",
        action="append",
        default=[],
        metavar="SPEC",
        help='once for each argument, such as "x:float32[batch=2,3,224,224]", "ids:int64[1,length=8]=0..999" or '
        '"scale:float=0.5"; a named axis is dynamic',
    )
    add("--capture", choices=("trace", "export"), help="PyTorch's tracer (the default) or torch.export")
    add("--output-name", action="append", metavar="NAME", help="once for each result")

    add = parser.add_argument_group("models by name").add_argument
    add("--cache-length", type=int, metavar="N", help="a cache of N tokens, and wholly static shapes")
    add("--batch-size", type=int, metavar="N", help="default: dynamic, or 1 with --cache-length")
    add("--sequence-length", type=int, metavar="N", help="fix an encoder's input, in tokens or samples")

    add = parser.add_argument_group("preparing for a device").add_argument
    add("--outputs", action="extend", nargs="+", metavar="NAME", help="cut the model at these modules or values")
    add(
        "--image-input",
        action="append",
        default=[],
        metavar="SPEC",
        help='the form in which the file takes an input, such as "x:uint8,channels_last,bgr,mean=0.5,0.4,0.3,std=0.2"',
    )

    add = parser.add_argument_group("the file").add_argument
    add("--opset", type=int, metavar="N", help="default: the target's highest, and 11 without one")
    add("--target", help=_TARGET)
    add("--avoid", action="append", default=[], metavar="OP,...", help="ONNX operators that the file must not have")
    add("--assume-finite", action="store_true", help=_FINITE_HELP)
    add("--quantization", choices=("qdq", "qoperator"), default="qdq", help="the form of quantized layers")
    add("--training", choices=("eval", "training", "preserve"), default="eval", help="the model's mode")
    add("--metadata", action="append", default=[], metavar="KEY=VALUE", help="text to store in the file")
    add("--external-data", action="store_true", help="write the weights to FILE.data")
    add("--no-export-params", action="store_true", help="make the weights inputs, and leave them out")
    add("--keep-initializers-as-inputs", action="store_true", help="make the weights inputs too")
    add("--no-constant-folding", action="store_true", help="keep what is computed from weights as nodes")
    add("--allow-frozen-values", action="store_true", help=_FROZEN_HELP)
    add("--state", action=argparse.BooleanOptionalAction, help=_STATE_HELP)
    add("--verbose", action="store_true", help="print the graph")

    _add_precision_flags(parser)

    add = parser.add_argument_group("verification").add_argument
    add("--verify", action="store_true", help="compare with eager PyTorch, and write nothing on a mismatch")
    add("--op-level-debug", action="store_true", help="verify, and find the first operator that differs")
    add("--runtime", metavar="PYTHON", help="verify in another Python's ONNX Runtime, or its --target tool chain")
    add("--rtol", type=float, help="verify with this relative tolerance")
    add("--atol", type=float, help="verify with this absolute tolerance")
    add("--report", metavar="FILE", help="write the findings as SARIF, even if the export fails")
