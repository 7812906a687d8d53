"""Build machine code for every launch that the Triton route makes, without a GPU. Run as a script."""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rsfast.kernels import columns
from rsfast.kernels.gpu import chain as triton_kernels
from rsfast.kernels.raw_batch import RawBatch

POINTERS = {
    torch.uint8: "*u8",
    torch.uint16: "*u16",
    torch.int16: "*i16",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}
CASES = [
    (torch.uint8, (256, 256, 3), None, True),
    (torch.uint16, (37, 41, 13), (25, 28), False),
    (torch.int16, (1, 1, 1), None, False),
]


def compile_launch(call, architecture):
    kernel, *arguments = call.args
    signature, constants, aligned = {}, {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        if torch.is_tensor(value):
            signature[parameter.name] = POINTERS[value.dtype]
            aligned[(parameter.num,)] = [["tt.divisibility", 16]]
        elif parameter.do_not_specialize:
            signature[parameter.name] = "i32"
        else:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
    options = {name: value for name, value in call.kwargs.items() if name.startswith("num_")}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name])
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "cubin_bytes": len(kernel.asm["cubin"]),
        "fp64": ".f64" in ptx,
        "registers": int(re.search(rb"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(rb"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "stores": sorted(set(re.findall(r"st\.global\.(\S+)", ptx))),
        "tensor_cores": "mma" in ptx,
    }


def compile_launches(launch, architecture):
    """Describe the machine code of each kernel that `launch()` would start."""
    with mock.patch.object(triton.JITFunction, "run", autospec=True) as run:
        launch()
    return [describe(compile_launch(call, architecture)) for call in run.call_args_list]


def launch_the_chain():
    for dtype, shape, crop_size, rgb in CASES:
        raw, per_band = RawBatch.of(torch.zeros(2, *shape, dtype=dtype)), torch.ones(shape[2])
        triton_kernels.scale(raw, per_band, per_band)
        triton_kernels.augment(raw, torch.zeros(2, columns.COUNT), per_band, per_band, crop_size, rgb)


if __name__ == "__main__":
    json.dump(compile_launches(launch_the_chain, int(sys.argv[1])), sys.stdout)
