"""Half precision for frozen models, only where real images show that it gives fp32's labels."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from rsfast.runtime.device import Precision, Runtime, half_precision

LEAST_AGREEMENT = 0.995
LEAST_CLEAR_SHARE = 0.75  # with more close calls than that, two passes take longer than one in fp32
TRIAL_IMAGES = 512
TRIALS_IN_A_JOB = 8  # a shorter job does not repay its trial


def precision_to_try(runtime: Runtime, images: float) -> Precision | None:
    return half_precision(runtime.device) if images >= TRIALS_IN_A_JOB * TRIAL_IMAGES else None


def trial_sample[Images: (np.ndarray, list)](images: Images) -> Images:
    """From all over, since images come sorted by class."""
    return images[:: max(1, len(images) // TRIAL_IMAGES)]


def passes_trial(
    quick: Callable[[Tensor], Tensor], exact: Callable[[Tensor], Tensor], samples: Iterable[Tensor]
) -> bool:
    pairs = [(quick(batch), exact(batch)) for batch in samples]
    return bool(pairs) and _agree(*map(torch.cat, zip(*pairs, strict=True)))


def in_two_passes(
    logits_in: Callable[[Precision, np.ndarray], Tensor], half: Precision, indices: np.ndarray
) -> Tensor:
    """Logits from `half` for the clear cases, if those pass a trial, and from fp32 for the close calls."""
    quick, exact = (logits_in(precision, trial_sample(indices)) for precision in (half, "fp32"))
    errors = (quick - exact).gather(1, exact.topk(2).indices).diff().abs()
    least_lead = errors.quantile(LEAST_AGREEMENT)
    clear = _lead(quick) > least_lead
    if clear.float().mean() < LEAST_CLEAR_SHARE or not _agree(quick[clear], exact[clear]):
        return logits_in("fp32", indices)
    logits = logits_in(half, indices)
    close = ~(_lead(logits) > least_lead)  # NaN too
    if close.any():
        logits[close] = logits_in("fp32", indices[close.numpy()])
    return logits


def _agree(quick: Tensor, exact: Tensor) -> bool:
    return bool((quick.argmax(1) == exact.argmax(1)).float().mean() >= LEAST_AGREEMENT)


def _lead(logits: Tensor) -> Tensor:
    """Of the likeliest class over the next."""
    first, second = logits.topk(2).values.unbind(1)
    return first - second
