"""What ATen sees: each call is checked as a card would check it, run on the CPU, and its results marked."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.simulated.card import CARD, HOST, PINNED, place_of, storage_of, tensors_in
from tests.simulated.streams import current_stream

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
CONVOLUTIONS = {aten.convolution.default, aten.convolution_backward.default}
READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operations(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func, args, kwargs):
        card, thread = self._card, self._card.thread
        inputs = list(tensors_in((*args, *kwargs.values())))
        reads_card = any(place_of(each) == CARD for each in inputs)
        place = thread.requested or (CARD if reads_card else HOST if inputs else thread.implied)
        if func.is_view or (place == HOST and not reads_card):
            return func(*args, **kwargs)
        if reads_card:
            self._check_devices(func, args, kwargs, inputs)
        on_card = reads_card or place == CARD
        capture = thread.capture if on_card else None
        if capture:
            self._check_capturable(func, args, kwargs)
            call = capture.before(func, args, kwargs, _written(func, args, kwargs))
        result = run(card, func, args, kwargs) if on_card else func(*args, **kwargs)
        self._mark(result, inputs, place)
        if on_card:
            card.operations += 1
            current_stream(card).add_work()
        if capture:
            capture.after(call, result)
        return result

    def _mark(self, result, inputs, place):
        given = [storage_of(each) for each in inputs]
        for tensor in tensors_in([result]):
            storage = storage_of(tensor)
            if storage is None:
                continue
            fresh = not any(storage is each for each in given)
            if place_of(tensor) == CARD or (fresh and place == CARD):
                if self._card.kind == "mps" and tensor.dtype == torch.float64:
                    raise TypeError(
                        "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support "
                        "float64. Please use float32 instead."
                    )
                self._card.hold(storage)
            elif fresh and place == PINNED:
                storage.place = PINNED

    def _check_devices(self, func, args, kwargs, inputs):
        if func.overloadpacket in (aten.copy_, aten._foreach_copy_, aten.set_):
            return
        if func.overloadpacket in INDEXING and place_of(args[0]) == CARD:
            inputs = tensors_in(args[2:])
        shaped = [each for each in inputs if each.ndim]
        for tensor in (*shaped, *_written(func, args, kwargs)):
            if place_of(tensor) != CARD and storage_of(tensor) is not None:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{self._card.device} and cpu! (in {func})"
                )

    def _check_capturable(self, func, args, kwargs):
        refuse = self._card.refuse_in_capture
        if func is aten.copy_.default:
            places = {place_of(args[0]), place_of(args[1])}
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
            if HOST in places or (PINNED in places and not non_blocking):
                refuse("an upload" if place_of(args[0]) == CARD else "a value is read back")
        elif func.overloadpacket in INDEXING:
            indices = list(tensors_in(args[1]))
            if any(place_of(each) != CARD for each in indices):
                refuse("an upload of indices")
            fills = func.overloadpacket is not aten.index and place_of(args[2]) != CARD
            if any(each.dtype == torch.bool for each in indices) and not fills:
                refuse("a mask is read back")
        elif READING.intersection(func.tags) and not (
            self._card.thread.checking_bounds or kwargs.get("output_size")
        ):
            refuse(f"a value is read back by {func}")


def run(card, func, args, kwargs):
    """The card's own arithmetic and random stream, on the CPU."""
    if func in CONVOLUTIONS and (dtype := args[0].dtype).itemsize == 2:
        # As tensor cores do. A CPU's own 16-bit convolutions are slow, and on tiny maps wrong.
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda each: each.to(dtype), result)
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return func(*args, **kwargs)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{card.kind}' device type for generator but found 'cpu'")
    host_state = torch.get_rng_state()
    torch.set_rng_state(card.generator.get_state())
    try:
        return func(*args, **kwargs)
    finally:
        card.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _written(func, args, kwargs):
    if func is aten.native_batch_norm.default:  # its schema does not own up to the running statistics
        return list(tensors_in(args[3:5]))
    if not func._schema.is_mutable:
        return []
    parameters = func._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return list(tensors_in(given.get(each.name) for each in parameters if each.is_write))
