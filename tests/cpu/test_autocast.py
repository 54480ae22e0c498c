import threading
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_shim as amp
from amp_shim.cpu import lists
from tests.cpu import derive_lists
from tests.cpu.forks import on_cpu, under_cpu

HALF, FLOAT = torch.float16, torch.float32
LISTED = {op for name in dir(lists) if name.isupper() for op in getattr(lists, name)}


def test_the_lists_hold_every_op_that_this_torch_casts():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    names = {
        name.removeprefix("aten::").partition(".")[0]
        for name in registered
        if name.startswith("aten::")
    }
    only_on_a_gpu = {name for name in names if "cudnn" in name or "miopen" in name}
    assert names - LISTED - only_on_a_gpu <= {"binary_cross_entropy", "linalg_matrix_sqrth"}
    for name, ops in derive_lists.derive().items():
        assert set(ops) <= set(getattr(lists, name))


def compare_listed_ops():
    from tests.cpu import op_sweep

    wanted = LISTED | {"binary_cross_entropy", "cross_entropy", "interpolate", "mean", "relu"}
    return op_sweep.compare([op for op in op_sweep.op_db if op.name.split(".")[-1] in wanted])


@pytest.mark.skipif(not find_spec("expecttest"), reason="torch's samples need expecttest")
def test_the_listed_ops_give_the_dtypes_that_they_give_on_fake_cuda_tensors():
    # Importing the samples freezes the flags of torch.backends for the rest of a process.
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        compared = pool.submit(compare_listed_ops).result()
    assert [row for row in compared if row[2] != row[3]] == []
    assert len({row[0] for row in compared}) > 60
    refusals = {row[2] for row in compared if isinstance(row[2], str)}
    assert refusals == {"unsafe to autocast", "at::autocast::prioritize"}


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@under_cpu
def test_recurrent_layers_train_in_float16(layer):
    model = layer(4, 4, 2, bidirectional=True).cuda()
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(3, 2, 4).cuda(), [3, 2])
    with torch.autocast("cuda"):
        outputs = [model(torch.randn(3, 2, 4).cuda())[0], model(packed)[0].data]
        sum(output.sum() for output in outputs).backward()
    assert [output.dtype for output in outputs] == [HALF, HALF]
    assert all(param.grad.abs().sum() > 0 for param in model.parameters())


def convolve_and_multiply(dtype):
    torch.manual_seed(0)
    x, kernel, weight = (
        torch.randn(shape).half().to(dtype).requires_grad_()
        for shape in [(2, 3, 6, 6), (4, 3, 3, 3), (4, 4)]
    )
    outputs = [F.conv2d(x, kernel), weight @ weight]
    gradients = torch.autograd.grad(outputs[0].sum(), [x, kernel])
    assert {each.dtype for each in (*outputs, *gradients)} == {dtype}
    with pytest.raises(RuntimeError, match="dtype"):
        weight.half() @ weight.float()
    return [each.half().tolist() for each in (*outputs, *gradients)]


def test_a_half_precision_product_is_the_float32_one_rounded_once():
    assert on_cpu(convolve_and_multiply, HALF) == convolve_and_multiply(FLOAT)


@under_cpu
def test_the_scaler_skips_an_overflow_and_then_steps():
    model = nn.Linear(1, 1, bias=False).cuda()
    nn.init.ones_(model.weight)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler("cuda")
    seen = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(torch.ones(1, 1, device="cuda")).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((model.weight.item(), scaler.get_scale()))
    assert seen == [(1.0, 32768.0), (0.5, 32768.0)]


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@under_cpu
def test_a_scaler_takes_a_tensor_as_its_new_scale(device_type):
    scaler = torch.amp.GradScaler(device_type)
    scaler.scale(torch.ones(()).cuda())
    scaler.update(torch.tensor(8.0))
    assert scaler.get_scale() == 8


@under_cpu
def test_the_cache_of_weights_goes_stale_as_it_does_on_a_gpu():
    weight, x = nn.Parameter(torch.ones(1, 1)), torch.ones(1, 1)
    with torch.autocast("cuda"):
        F.linear(x, weight)
        weight.data += 1
        assert F.linear(x, weight).item() == 1
    with torch.autocast("cuda"):
        assert F.linear(x, weight).item() == 2


@under_cpu
def test_the_cpus_autocast_casts_only_until_the_script_uses_the_gpu():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    with torch.autocast("cpu"):
        assert (layer(x).dtype, x.device.type) == (torch.bfloat16, "cpu")
        assert (layer.cuda()(x).dtype, x.device.type) == (FLOAT, "cuda")


@under_cpu
def test_a_data_set_is_not_cast():
    class Squares(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return torch.ones(2, 2) @ torch.ones(2, 2)

    amp.initialize(nn.Linear(2, 2).cuda(), verbosity=0)
    assert next(iter(torch.utils.data.DataLoader(Squares(), sampler=[0]))).dtype is FLOAT


@pytest.mark.parametrize("reentrant", [True, False])
@under_cpu
def test_a_recomputed_block_gets_its_casts_and_its_gpu(reentrant):
    seen = []

    def block(x):
        y = x @ torch.ones(2, 2, device="cuda")
        seen.append((y.dtype, y.is_cuda))
        return y.exp()

    with torch.autocast("cuda"):
        loss = checkpoint(
            block, torch.ones(2, 2, requires_grad=True), use_reentrant=reentrant
        ).sum()
    loss.backward()
    assert seen == [(HALF, True)] * 2


@under_cpu
def test_custom_fwd_casts_its_inputs():
    class Same(torch.autograd.Function):
        forward = staticmethod(
            torch.amp.custom_fwd(lambda _, x: x + 0, device_type="cuda", cast_inputs=FLOAT)
        )

    with torch.autocast("cuda"):
        assert Same.apply(torch.ones(1, dtype=HALF)).dtype is FLOAT


@under_cpu
def test_the_shim_casts_as_apex_did_in_every_thread_until_it_is_reset():
    def dtypes():
        x = torch.ones(2, 2).cuda()
        products = [x @ x, torch.einsum("ij,jk", x, x), (x @ x).sum(), (x @ x).cpu()]
        seen.append([product.dtype for product in products])

    seen = []
    amp.initialize(nn.Linear(2, 2).cuda(), verbosity=0)
    dtypes()
    thread = threading.Thread(target=dtypes)
    thread.start()
    thread.join()
    amp.reset()
    with torch.autocast("cuda"):
        dtypes()
    assert seen == [[HALF, FLOAT, FLOAT, FLOAT]] * 2 + [[HALF, HALF, FLOAT, HALF]]


def train(level, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(device)
    optimizer = amp.optimizers.FusedAdam(model.parameters(), 0.01)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    for x in torch.randn(8, 6, 4).to(device):
        optimizer.zero_grad()
        with amp.scale_loss(model(x).float().square().mean(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    return [param.tolist() for param in model.parameters()]


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_the_shim_trains_as_it_does_for_a_script_that_names_the_cpu(level):
    assert on_cpu(train, level, "cuda") == on_cpu(train, level, "cpu")
