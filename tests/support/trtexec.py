"""Takes `trtexec`'s options, and builds with TensorRT for RTX, which needs no GPU to do so."""

import argparse
import os
import sys
from pathlib import Path

print(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{os.environ.get('TENSORRT', 110201)}] [b2]")
parser = argparse.ArgumentParser(allow_abbrev=False)
for option in ("onnx", "saveEngine", "minShapes", "optShapes", "maxShapes"):
    parser.add_argument(f"--{option}", required=True)
# TensorRT for RTX has neither weak typing nor TF32, so these cannot change its plan. They are
# required, because trtexec would change the precision or need a GPU without them.
for option in ("stronglyTyped", "noTF32", "skipInference"):
    parser.add_argument(f"--{option}", action="store_true", required=True)
arguments = parser.parse_args()

import tensorrt_rtx_libs  # noqa: E402, F401, I001
import tensorrt_rtx_bindings as trt  # noqa: E402

logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
reader = trt.OnnxParser(network, logger)
if not reader.parse(Path(arguments.onnx).read_bytes()):
    sys.exit(f"[E] {reader.get_error(0)}")
profile, config = builder.create_optimization_profile(), builder.create_builder_config()
ends = [text.split(":") for text in (arguments.minShapes, arguments.optShapes, arguments.maxShapes)]
profile.set_shape(ends[0][0], *([int(side) for side in shape.split("x")] for _, shape in ends))
config.add_optimization_profile(profile)
if (plan := builder.build_serialized_network(network, config)) is None:
    sys.exit("[E] the builder refused the network")
Path(arguments.saveEngine).write_bytes(bytes(plan))
