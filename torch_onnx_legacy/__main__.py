import sys

from torch_onnx_legacy.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
