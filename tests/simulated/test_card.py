"""The simulated card refuses what a real one refuses, and allows what it allows."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

MIB = 2**20


def having(**arguments):
    return pytest.mark.parametrize("card", [arguments], indirect=True, ids=str)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2))


def test_tensors_say_where_they_lie(card):
    host = torch.ones(4)
    there = host.cuda()
    on_card = there[1:], there + torch.tensor(1.0), there[torch.tensor([0])], copy.deepcopy(there)
    on_card += torch.tensor([1], device="cuda"), there.new_zeros(2), host.to(there), torch.eye(2, device=0)
    assert {(each.device, each.is_cuda) for each in on_card} == {(torch.device("cuda:0"), True)}
    on_host = host, there.cpu(), host.pin_memory(), torch.zeros_like(there, device="cpu")
    assert [(each.is_cpu, each.is_pinned()) for each in on_host] == [(True, n == 2) for n in range(4)]
    assert there.to("cuda") is there
    assert there.cpu().add_(1).tolist() != there.tolist() == host.tolist()


def test_other_threads_see_the_card(card):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.ones(2, device="cuda") * 2).result().is_cuda


@pytest.mark.parametrize(
    "fault",
    [
        lambda there, host: there + host,
        lambda there, host: torch.cat([there, host]),
        lambda there, host: host[there.long()],
        lambda there, host: there.index_select(0, host.long()),
        lambda there, host: host.sum().add_(there.sum()),
        lambda there, host: nn.Linear(2, 2)(there),
    ],
)
def test_mixed_devices_are_refused(card, fault):
    with pytest.raises(RuntimeError, match="same device"):
        fault(torch.ones(2, device="cuda"), torch.ones(2))


def test_numpy_cannot_see_the_card(card):
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        torch.ones(2, device="cuda").numpy()


def test_gradients_lie_with_their_tensors(card):
    host, layer = torch.ones(1, 2, requires_grad=True), nn.Linear(2, 2).cuda()
    output = checkpoint(lambda x: layer(x + torch.ones(2, device=x.device)), host.cuda(), use_reentrant=False)
    output.sum().backward()
    assert layer.weight.grad.is_cuda
    assert torch.equal(host.grad[0], layer.weight.sum(0).cpu())
    assert host.grad.is_cpu


@pytest.mark.parametrize(
    "fault",
    [
        lambda there: there.sum().item(),
        lambda there: bool(there[0]),
        lambda there: there.tolist(),
        lambda there: there.cpu(),
        lambda there: there[there > 0],
        lambda there: there.nonzero(),
        lambda there: there[[0, 1]],
        lambda there: torch.ones(2).cuda(non_blocking=True),
        lambda there: torch.tensor(1.0, device="cuda"),
        lambda there: torch.cuda.synchronize(),
    ],
)
def test_a_capture_refuses_the_host_and_leaves_no_trace(card, fault):
    there = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="stream is capturing"):
        captured(lambda: fault(there.add_(1)))
    assert there.tolist() == [1, 1]
    assert card.captures == 0


def test_a_graph_freezes_python_but_reads_tensors_anew(card):
    rate, pinned, there = 2.0, torch.ones(1).pin_memory(), torch.ones(1, device="cuda")
    graph, result = captured(lambda: there * rate + pinned.cuda(non_blocking=True))
    assert result.isnan().all()
    rate = 100.0
    there.fill_(3)
    pinned.fill_(4)
    graph.replay()
    assert result.item() == 3 * 2 + 4
    assert (card.captures, card.replays) == (1, 1)


def test_a_graph_does_not_keep_its_inputs_alive(card):
    inputs = [torch.ones(1, device="cuda")]
    graph, _ = captured(lambda: inputs[0] + 1)
    inputs.clear()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_a_side_stream_must_leave_from_the_capture_and_return_to_it(card):
    there, side = torch.ones(1, device="cuda"), torch.cuda.Stream()

    def branch(fork=True, join=True):
        if fork:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            there.add_(1)
        if join:
            side.record_event().wait()

    with pytest.raises(RuntimeError, match="left out of the graph"):
        captured(lambda: branch(fork=False))
    with pytest.raises(RuntimeError, match="unjoined"):
        captured(lambda: branch(join=False))
    captured(branch)[0].replay()
    assert there.item() == 2


@pytest.mark.filterwarnings("ignore:.*capturable=True")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_replayed_training_equals_eager_training(card, dtype):
    def train(graphed):
        model, images = network().cuda(), torch.randn(8, 3, 4, 4, device="cuda")
        rate, scaler = torch.tensor(0.1, device="cuda"), torch.amp.GradScaler("cuda", init_scale=2.0**18)
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=True)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, cache_enabled=False):
                logits = model(images)
            assert logits.dtype == dtype
            scaler.scale(logits.float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

        step()
        again = captured(step)[0].replay if graphed else step
        for _ in range(7):
            rate.mul_(0.9)
            again()
        assert (scaler.get_scale() < 2**18) == (dtype == torch.float16)  # which overflows at first
        return {name: each.cpu() for name, each in model.state_dict().items()}

    eager = train(graphed=False)
    torch.testing.assert_close(train(graphed=True), eager, rtol=0, atol=0)
    assert not torch.equal(eager["0.weight"], network()[0].weight)


def test_the_card_has_a_random_stream_of_its_own(card):
    torch.cuda.manual_seed(1)
    host_state = torch.get_rng_state()
    with torch.random.fork_rng(devices=[0]):
        first = torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), first)
    assert not torch.equal(torch.rand(4, device="cuda"), first)
    assert torch.equal(torch.get_rng_state(), host_state)


@having(memory=10 * MIB)
def test_memory_is_counted_and_runs_out(card):
    kept = torch.zeros(MIB, device="cuda")[:1]
    assert (kept.new_zeros(MIB).to("meta") + 1).is_meta
    assert torch.cuda.mem_get_info() == (6 * MIB, 10 * MIB)
    assert torch.cuda.max_memory_allocated() == 8 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        kept.new_zeros(2 * MIB)
    del kept
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.memory_allocated() == torch.cuda.max_memory_reserved() == 0


def test_a_graph_reserves_its_temporaries(card):
    graph, result = captured(lambda: torch.ones(MIB, device="cuda").sum())
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (4, 4 * MIB + 4)
    del graph
    assert torch.cuda.memory_reserved() == result.nbytes


@having(capability=(7, 5))
def test_an_old_card_only_emulates_bf16(card):
    assert torch.cuda.get_device_capability() == (7, 5)
    assert torch.cuda.is_bf16_supported()
    assert not torch.cuda.is_bf16_supported(including_emulation=False)


@having(kind="mps")
def test_apples_gpu_trains_but_has_no_float64(card):
    assert torch.backends.mps.is_available()
    assert not torch.cuda.is_available()
    model = network().to("mps")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with torch.random.fork_rng(devices=[card.device], device_type="mps"):
        model(torch.ones(2, 3, 4, 4, dtype=torch.float64).to("mps", torch.float32)).sum().backward()
    optimizer.step()
    weight = model[0].weight
    assert (weight.device.type, weight.is_mps, weight.is_cuda) == ("mps", True, False)
    assert torch.mps.current_allocated_memory() >= 4 * weight.nbytes
    with pytest.raises(TypeError, match="float64"):
        weight.double()
