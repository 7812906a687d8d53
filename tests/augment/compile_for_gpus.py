"""Build machine code for every launch that the Triton route makes, without a GPU. Run as a script."""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rsfast.augment import columns, triton_kernels
from rsfast.data.raw import RawBatch

POINTERS = {
    torch.uint8: "*u8",
    torch.uint16: "*u16",
    torch.int16: "*i16",
    torch.int64: "*i64",
    torch.float32: "*fp32",
}
CASES = [
    (torch.uint8, (256, 256, 3), None, True),
    (torch.uint16, (37, 41, 13), (25, 28), False),
    (torch.int16, (1, 1, 1), None, False),
]


def compile_launch(kernel, arguments, architecture):
    named = dict(zip(kernel.arg_names, arguments, strict=True))
    constants = {name: value for name, value in named.items() if not torch.is_tensor(value)}
    signature = {name: "constexpr" if name in constants else POINTERS[named[name].dtype] for name in named}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(named) if name not in constants}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32))


def compile_all(architecture):
    with mock.patch.object(triton.JITFunction, "run", autospec=True) as launch:
        for dtype, shape, crop_size, rgb in CASES:
            raw, per_band = RawBatch.of(torch.zeros(2, *shape, dtype=dtype)), torch.ones(shape[2])
            triton_kernels.scale(raw, per_band, per_band)
            triton_kernels.augment(raw, torch.zeros(2, columns.COUNT), per_band, per_band, crop_size, rgb)
    return [compile_launch(call.args[0], call.args[1:], architecture) for call in launch.call_args_list]


if __name__ == "__main__":
    built = compile_all(int(sys.argv[1]))
    json.dump(
        [{"name": k.name, "cubin_bytes": len(k.asm["cubin"]), "fp64": ".f64" in k.asm["ptx"]} for k in built],
        sys.stdout,
    )
