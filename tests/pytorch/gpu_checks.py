"""Training as it is done on a real accelerator. Only scripts/device runs this."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerator import DEVICE
from device_checks import seed, sites, watching  # noqa: F401
from support import run_script
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fptrap

cuda = pytest.mark.skipif(DEVICE != "cuda", reason="it needs CUDA")
#: The logits are large enough to be treated as those of a language model.
BATCH, WIDTH, CLASSES, STEPS, BAD_STEP = 64, 32, 8192, 8, 6
#: For the column of the input that brings each about when it is 0.
BUGS = {0: "h = h * x[:, :1].log()", 1: "h = (h * h * x[:, 1:2] + x[:, 1:2]).sqrt()"}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1))
        self.last = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        h = self.first(x)
        h = h * x[:, :1].log()
        h = (h * h * x[:, 1:2] + x[:, 1:2]).sqrt()
        return self.last(h)


def samples(bug):
    x, labels = 1 + torch.rand(STEPS * BATCH, WIDTH), torch.randint(CLASSES, (STEPS * BATCH,))
    if bug is not None:
        x[(BAD_STEP - 1) * BATCH + 3, bug] = 0
    return TensorDataset(x, labels)


def eager(model, optimizer, dtype=None):
    scaler = torch.amp.GradScaler(DEVICE, 2.0**26, enabled=dtype == torch.float16)
    scaler.set_backoff_factor(1 / 256)

    def step(x, labels):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None, cache_enabled=False):
            loss = F.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), **options)


def compiled(model, **options):
    torch.compiler.reset()
    return eager(torch.compile(model, **options), adam(model))


def compiled_step(model):
    torch.compiler.reset()
    optimizer = adam(model)
    update = torch.compile(optimizer.step)

    def step(x, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        update()

    return step


def on_side_stream(model):
    inner, side = eager(model, adam(model)), torch.cuda.Stream()

    def step(x, labels):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)  # What reads from another stream reads too early.
            inner(x, labels)
        torch.cuda.current_stream().wait_stream(side)

    return step


def graphed_module(model):
    x = 1 + torch.rand(BATCH, WIDTH, device=DEVICE)
    return eager(torch.cuda.make_graphed_callables(model, (x,)), adam(model))


def captured(model, with_step):
    optimizer = adam(model, capturable=True)
    x = 1 + torch.rand(BATCH, WIDTH, device=DEVICE)
    labels = torch.zeros(BATCH, dtype=torch.long, device=DEVICE)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            eager(model, optimizer)(x, labels)
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        F.cross_entropy(model(x), labels).backward()
        if with_step:
            optimizer.step()

    def step(*batch):
        x.copy_(batch[0]), labels.copy_(batch[1])
        graph.replay()
        if not with_step:
            optimizer.step()

    return step


def with_ddp(model):
    return eager(nn.parallel.DistributedDataParallel(model), adam(model))


def with_fsdp(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.last)
    return eager(fully_shard(model), adam(model))


WAYS = {
    "single": lambda model: eager(model, adam(model, foreach=False)),
    "foreach": lambda model: eager(model, adam(model, foreach=True)),
}
CUDA_WAYS = {
    "bfloat16": lambda model: eager(model, adam(model), torch.bfloat16),
    "float16": lambda model: eager(model, adam(model), torch.float16),
    "fused": lambda model: eager(model, adam(model, fused=True)),
    "float16, fused": lambda model: eager(model, adam(model, fused=True), torch.float16),
    "side stream": on_side_stream,
    "compiled": compiled,
    "reduce-overhead": lambda model: compiled(model, mode="reduce-overhead"),
    "compiled step": compiled_step,
    "graphed module": graphed_module,
    "captured passes": lambda model: captured(model, with_step=False),
    "captured step": lambda model: captured(model, with_step=True),
    "DDP": with_ddp,
    "FSDP2": with_fsdp,
}
WAYS |= CUDA_WAYS if DEVICE == "cuda" else {}
#: These cannot be replayed, and so have their fault at this line.
AT_THE_CALL = {
    "captured step": ("graph.replay()", "graph.replay()"),
    "FSDP2": ("loss = F.cross_entropy(model(x), labels)", "scaler.scale(loss).backward()"),
}


@pytest.fixture(params=WAYS)
def way(request):
    if request.param not in ("DDP", "FSDP2"):
        yield request.param
        return
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield request.param
    dist.destroy_process_group()


def train(way, bug, model=None):
    """Returns all that the run has left behind."""
    torch.manual_seed(0)
    model = (model or Model()).to(DEVICE)
    step = WAYS[way](model)
    for batch in DataLoader(samples(bug), BATCH, pin_memory=DEVICE == "cuda"):
        step(*(each.to(DEVICE, non_blocking=True) for each in batch))
    tensors = [getattr(each, "to_local", each.detach)() for each in model.state_dict().values()]
    return [*tensors, torch.get_device_module(DEVICE).get_rng_state()]


@pytest.mark.parametrize("bug", [None, *BUGS], ids=["healthy", "forward", "backward"])
def test_training_ends_as_unwatched_and_a_bug_has_its_line(way, bug):
    expected = train(way, bug)
    with watching() as watch:
        left = train(way, bug)
    torch.testing.assert_close(left, expected, rtol=0, atol=0, equal_nan=True)
    if bug is None:
        assert sites(watch) == [], watch.report()
    else:
        lines = [line for _, line in sites(watch)]
        assert lines[:1] == [AT_THE_CALL.get(way, BUGS)[bug]] and len(lines) <= 2, watch.report()


@pytest.mark.parametrize("bug", BUGS, ids=["forward", "backward"])
def test_no_weight_is_touched_in_raise_mode(way, bug):
    if way == "captured step":
        pytest.skip("the graph takes the step")
    model = Model()
    with pytest.raises(fptrap.FloatingPointFault), watching("raise"):
        train(way, bug, model)
    assert all(each.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_bad_sample_is_named_through_a_pinning_loader(workers):
    model, data = Model().to(DEVICE), samples(None)
    data.tensors[0][317, 5] = math.nan
    step = eager(model, adam(model))
    with watching() as watch:
        for batch in DataLoader(data, BATCH, num_workers=workers, pin_memory=DEVICE == "cuda"):
            step(*(each.to(DEVICE, non_blocking=True) for each in batch))
    assert [fault.kind for fault in watch.faults] == ["nonfinite"], watch.report()
    assert "317" in watch.faults[0].details["sample"]


@cuda
def test_a_captured_model_is_replayed_eagerly_in_inference():
    model, x = Model().to(DEVICE).eval(), 1 + torch.rand(BATCH, WIDTH, device=DEVICE)
    with watching() as watch, torch.no_grad():
        model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(x)
        for value in (1.0, 0.0, 1.0):
            x[3, 0] = value
            graph.replay()
        logits.argmax().item()
    assert sites(watch)[0] == ("divbyzero", BUGS[0]), watch.report()


@cuda
def test_a_device_side_assert_stays_the_programs_error(tmp_path):
    source = """
        import torch
        model = torch.nn.Embedding(4, 4).cuda()
        loss = model(torch.tensor([9]).cuda()).sum()
        loss.backward()
        print(loss.item())
    """
    done = run_script(tmp_path, source, "-m", "fptrap")
    assert done.returncode == 1 and "device-side assert" in done.stderr, done.stderr
    assert done.stderr.count("Traceback") == 1 and "fptrap failed" not in done.stderr, done.stderr


@cuda
def test_a_birth_is_found_before_sampling_from_it_breaks_the_device(tmp_path):
    source = """
        import torch
        model = torch.nn.LayerNorm(4, eps=0).cuda()
        logits = model(torch.ones(4).cuda())
        print(logits.softmax(0).multinomial(1).item())
    """
    done = run_script(tmp_path, source, "-m", "fptrap")
    assert "device-side assert" in done.stderr and "program.py:4" in done.stderr, done.stderr


@cuda
def test_cupy_is_named_as_unwatched():
    cupy = pytest.importorskip("cupy")
    with watching() as watch:
        cupy.ones(3).sum()
    assert watch.unwatched == ["the arithmetic of cupy on a device"]


# Real models


def llama(dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(DEVICE, dtype)


@pytest.mark.parametrize("is_bad", [False, True], ids=["healthy", "overflow"])
def test_generating_with_a_cache_gives_the_same_tokens(is_bad):
    model, tokens = llama(torch.float16).eval(), torch.randint(3, 512, (2, 6)).to(DEVICE)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6]).to(DEVICE)
    for each in model.model.layers[1].mlp.parameters() if is_bad else ():
        each.data *= 3000

    def generate():
        torch.manual_seed(0)
        options = {"do_sample": not is_bad, "max_new_tokens": 8, "pad_token_id": 0}
        return model.generate(tokens, attention_mask=mask, **options).tolist()

    expected = generate()
    with watching() as watch:
        assert generate() == expected
    assert bool(sites(watch)) == is_bad, watch.report()
    assert not is_bad or "layers.1.mlp" in watch.faults[0].details["module"], watch.report()


def test_a_language_model_with_all_labels_ignored_fails_in_its_loss():
    model, tokens = llama(torch.bfloat16), torch.randint(512, (2, 16)).to(DEVICE)
    model.gradient_checkpointing_enable()
    optimizer = adam(model)
    with watching() as watch:
        for labels in (tokens, tokens, torch.full_like(tokens, -100)):
            assert watch.faults == []
            model(tokens, labels=labels, use_cache=False).loss.backward()
            optimizer.step(), optimizer.zero_grad()
    assert [fault.kind for fault in watch.faults] == ["invalid"], watch.report()
    assert "ignore_index" in watch.faults[0].hint


@cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("bug", [None, *BUGS], ids=["healthy", "forward", "backward"])
def test_a_lightning_trainer(precision, bug):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return adam(self)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    with watching() as watch:
        trainer = lightning.Trainer(max_epochs=1, precision=precision, gradient_clip_val=1, **quiet)
        trainer.fit(Task(), DataLoader(samples(bug), BATCH))
    lines = [line for _, line in sites(watch)]
    assert lines[:1] == ([] if bug is None else [BUGS[bug]]) and len(lines) <= 2, watch.report()


@cuda
@pytest.mark.parametrize("is_bad", [False, True], ids=["healthy", "negative variance"])
def test_a_torchvision_network(is_bad):
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=10).to(DEVICE)
    model.to(memory_format=torch.channels_last)
    step = eager(model, torch.optim.SGD(model.parameters(), 0.01, 0.9), torch.float16)
    x, labels = torch.randn(16, 3, 64, 64).to(DEVICE), torch.randint(10, (16,)).to(DEVICE)
    with watching() as watch:
        for _ in range(5):
            step(x, labels)
        model.layer2[1].bn1.running_var[3] = -1.0 if is_bad else 1.0
        with torch.inference_mode():
            model.eval()(x).argmax(1).tolist()
    modules = [fault.details["module"] for fault in watch.faults]
    assert modules == ["layer2.1.bn1 (BatchNorm2d)"] * is_bad, watch.report()
