import pytest
import torch

from rsfast.benchmarks.peer_engines import engine_peers
from rsfast.benchmarks.subjects import subject
from rsfast.inference.probes import random_images
from rsfast.runtime.device import has_bf16
from tests.small import NET

needs_bf16 = pytest.mark.skipif(not has_bf16(torch.device("cpu")), reason="needs a CPU with bf16")


@pytest.mark.parametrize(
    ("precision", "names", "least_error", "most_error"),
    [
        ("fp32", ["onnxruntime", "openvino"], 0, 1e-4),
        pytest.param("bf16", ["openvino"], 1e-4, 0.1, marks=needs_bf16),
    ],
)
def test_peers_give_the_logits_at_their_precision(monkeypatch, precision, names, least_error, most_error):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = subject(NET, 48, classes=5)
    batch = random_images(model.card, 7)
    peers = engine_peers(model, batch, precision)
    assert list(peers) == names
    for prepare in peers.values():
        forward = prepare()
        for count in 7, 1, 4:
            found, expected = forward(batch[:count]), model(batch[:count])
            assert found.shape == expected.shape
            assert least_error <= (found - expected).norm() / expected.norm() < most_error
