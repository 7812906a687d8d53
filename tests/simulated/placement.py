"""What Python sees: devices are read from the marks, and a request for the card becomes a mark."""

import copy

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from tests.simulated.card import CARD, HOST, PINNED, place_of, storage_of, tensors_in

FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
TO_NUMPY = {Tensor.numpy, Tensor.__array__}
TO_PYTHON = {Tensor.tolist, Tensor.__repr__, Tensor.__format__}
BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
ONLY_NAME_DEVICES = {torch.device, torch._C._nn._parse_to}


class Placement(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self._card = card
        self._answers = {
            Tensor.device.__get__: card.device,
            Tensor.is_cuda.__get__: card.kind == "cuda",
            Tensor.is_mps.__get__: card.kind == "mps",
            Tensor.is_cpu.__get__: False,
            Tensor.get_device: 0,
            Tensor.record_stream: None,
        }
        self._methods = {
            Tensor.to: self._to,
            Tensor.cpu: lambda tensor, **options: self._to(tensor, "cpu", **options),
            Tensor.cuda: lambda tensor, device=None, **options: self._to(tensor, device or "cuda", **options),
            Tensor.type_as: self._to,
            Tensor.pin_memory: self._pin,
            Tensor.is_pinned: lambda tensor: place_of(tensor) == PINNED,
        }

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in ONLY_NAME_DEVICES or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if func in self._methods:
            return self._methods[func](*args, **kwargs)
        on_card = any(place_of(each) == CARD for each in tensors_in((*args, *kwargs.values())))
        if on_card and func in self._answers:
            return self._answers[func]
        if on_card and func in TO_NUMPY and not kwargs.get("force"):
            raise TypeError(
                f"can't convert {self._card.device} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        if on_card and (func in TO_NUMPY or func in TO_PYTHON):
            return func(self._to(args[0], "cpu"), *args[1:], **kwargs)
        if on_card and func is Tensor.__deepcopy__:
            return _deep_copy(*args)

        requested = PINNED if kwargs.get("pin_memory") else self._place_named(kwargs.get("device"))
        if requested:
            kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
            kwargs["device"] = "cpu"
        if func in FROM_DATA:
            made = func(*args, **kwargs)
            return self._moved(made, requested or (CARD if on_card else HOST))
        # Unlike the card's, the CPU's one_hot reads its input to check it against the number of classes.
        checking_bounds = func is torch.nn.functional.one_hot and len(args) + len(kwargs) == 2
        implied = requested or (CARD if on_card else HOST)
        with self._card.thread.having(requested=requested, implied=implied, checking_bounds=checking_bounds):
            if func in BACKWARD:
                with self:  # for hooks, checkpointed blocks and custom functions
                    return redispatch_function(func, types, args, kwargs)
            return func(*args, **kwargs)

    def _place_named(self, device):
        """None for no device, or for one that PyTorch is left to deal with."""
        if device is None:
            return None
        device = torch.device(self._card.kind, device) if isinstance(device, int) else torch.device(device)
        if device.type == self._card.kind and device.index:
            raise RuntimeError(f"invalid device ordinal: {device}")
        return {"cpu": HOST, self._card.kind: CARD}.get(device.type)

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            model = args[0]
            args = (self._card.device if place_of(model) == CARD else model.device, model.dtype, *args[1:])
        if args and type(args[0]) is int:
            args = (torch.device(self._card.kind, args[0]), *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        place = self._place_named(device)
        options = {"dtype": dtype, "memory_format": layout or torch.preserve_format, "copy": copy}
        if place is None or storage_of(tensor) is None:
            return tensor.to(device=device, **options)
        if place == CARD:  # converted on the host's side, which has every dtype
            return self._moved(tensor.to(**options), CARD, non_blocking)
        return self._moved(tensor, HOST, non_blocking).to(**options)

    def _pin(self, tensor):
        if place_of(tensor) == CARD:
            raise RuntimeError("cannot pin a tensor on the card: only dense CPU tensors can be pinned")
        return self._moved(tensor, PINNED)

    def _moved(self, tensor, place, non_blocking=False):
        if place_of(tensor) == place or (place_of(tensor), place) == (PINNED, HOST):
            return tensor
        return _Move.apply(tensor, self._card, place, non_blocking)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, card, place, non_blocking):
        context.way_back = card, place_of(tensor), False
        with card.thread.having(requested=place), torch._C.DisableTorchFunction():
            return torch.empty_like(tensor).copy_(tensor, non_blocking)

    @staticmethod
    def backward(context, gradient):
        return _Move.apply(gradient, *context.way_back), None, None, None


def _deep_copy(tensor, memo):
    twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    twin.grad = None if tensor.grad is None else tensor.grad.clone()
    vars(twin).update(copy.deepcopy(vars(tensor), memo))
    return twin
