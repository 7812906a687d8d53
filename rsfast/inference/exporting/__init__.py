"""A model as one ONNX file. The ONNX packages are imported on use, since some machines lack them."""
