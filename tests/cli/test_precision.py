import numpy as np
import onnx
import pytest

EXPORT = "export nets.py:wide --input x:float32[batch=2,3] -o a.onnx"


def test_export_and_convert_take_a_folder_and_report(cli, tmp_path):
    np.save(tmp_path / "zoo/one.npy", np.random.default_rng(0).standard_normal((50, 3)))
    assert cli(EXPORT).status == 0
    for command in ("convert a.onnx -o a.onnx --verify", EXPORT):
        result = cli(f"{command} --precision int8 --calibration zoo --quantization qoperator")
        assert result.status == 0 and "With precision int8 the file takes" in result.out
        assert "on the first 1 of calibration" in result.out and "'output': 0." in result.out
        assert "MatMulInteger" in [node.op_type for node in onnx.load("a.onnx").graph.node]


@pytest.mark.parametrize("contents", [b"", b"PK\x03\x04 cut short", np.array([{}], object)])
def test_a_file_that_holds_no_numbers_gets_one_line(cli, contents, tmp_path):
    cli(f"{EXPORT} --precision int8 --calibration zoo").assert_one_line("has no .npy or .npz file")
    path = tmp_path / "zoo/bad.npy"
    path.write_bytes(contents) if isinstance(contents, bytes) else np.save(path, contents)
    cli(f"{EXPORT} --precision int8 --calibration zoo").assert_one_line(
        "bad.npy' is no example for this model. It is not"
    )
    assert not (tmp_path / "a.onnx").exists()
