"""Tensors on an accelerator. test_torch_device.py and scripts/device run this in a process."""

import copy
import ctypes
import gc
import itertools
import logging
import math
import os
import random
import weakref

import accelerator
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerator import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import fptrap

simulated = pytest.mark.skipif(not accelerator.IS_SIMULATED, reason="it needs the simulation")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def watching(on_fault="record", **settings):
    return fptrap.enabled(on_fault=on_fault, **settings)


def put(*numbers, **options):
    return torch.tensor(numbers, **options).to(DEVICE)


def sites(watch):
    assert watch.failures == [] and not any("failed" in gap for gap in watch.unwatched)
    return [
        (fault.kind, (fault.forward or fault.location).source.strip()) for fault in watch.faults
    ]


def reasons(fault):
    return " ".join(each.text for each in fault.because)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def around(function):
    return nn.Sequential(nn.Linear(4, 4), Lambda(function), nn.Linear(4, 2)).to(DEVICE)


def logarithm(x):
    return (x * 0).log()


def root(x):
    return (x * 0).sqrt()


def step(model, optimizer, x=None):
    optimizer.zero_grad()
    logits = model(torch.randn(3, 4).to(DEVICE) if x is None else x)
    loss = F.cross_entropy(logits, torch.zeros(3, dtype=torch.long).to(DEVICE))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item()


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


# A healthy step


@simulated
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_healthy_step_adds_few_kernels_and_one_wait_at_any_depth(monkeypatch, reentrant):
    monkeypatch.setattr(Checkpointed, "reentrant", reentrant)

    def cost(model, optimizer):
        step(model, optimizer), step(model, optimizer)
        before = accelerator.kernels.value, accelerator.waits.value
        step(model, optimizer)
        return accelerator.kernels.value - before[0], accelerator.waits.value - before[1]

    added = []
    for depth in (2, 24):
        blocks = [Checkpointed(nn.Linear(4, 4), nn.LayerNorm(4), nn.SiLU()) for _ in range(depth)]
        model = nn.Sequential(nn.Linear(4, 4), *blocks).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters())
        plain = cost(model, optimizer)
        with watching() as watch:
            added.append([a - b for a, b in zip(cost(model, optimizer), plain, strict=True)])
        assert sites(watch) == []
    assert added[0] == added[1]
    assert 0 < added[0][0] <= 40 and added[0][1] == 1


@pytest.mark.parametrize(
    ("value", "label", "expected"),
    [
        (1.0, 0, []),
        (0.0, 0, [("divbyzero", "return x.log()")]),
        (-1.0, 0, [("invalid", "return x.log()")]),
        (-1.0, -100, [("invalid", "return x.log()")]),
    ],
)
def test_large_logits_are_followed_through_their_loss(value, label, expected):
    def scores(x):
        return x.log()

    x, labels = torch.ones(4, 200_000), torch.tensor([0, 0, label, 0])
    x[2, 0 if value == 0 else 77] = value
    model, x = Lambda(scores), x.bfloat16().to(DEVICE).requires_grad_()
    with watching() as watch:
        F.nll_loss(model(x).float().log_softmax(-1), labels.to(DEVICE)).backward()
    assert sites(watch)[:1] == expected, watch.report()


def test_a_number_may_be_copied_into_a_tensor():
    with watching() as watch:
        put(1.0, 2.0).copy_(3.0)
    assert sites(watch) == []


def test_a_fully_masked_row_of_large_logits_is_born_in_its_softmax():
    x = torch.ones(4, 200_000).index_fill(0, torch.tensor(2), -math.inf).to(DEVICE)
    with watching() as watch:
        scores = x.log_softmax(-1)
        scores.sum().item()
    assert sites(watch) == [("invalid", "scores = x.log_softmax(-1)")]


@pytest.mark.parametrize("then", ["clip", "clip and drop", "repair", "step"])
def test_a_bad_gradient_is_found_whatever_becomes_of_it(then):
    def shifted_root(x):
        return (x * 0 + shift).sqrt()

    model = around(shifted_root)
    optimizer = torch.optim.SGD(model.parameters())
    with watching() as watch:
        for shift in (1, 0):  # noqa: B007
            optimizer.zero_grad()
            model(torch.ones(3, 4).to(DEVICE)).sum().backward()
            if "clip" in then:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if "drop" in then:
                optimizer.zero_grad(set_to_none=False)
            for each in model.parameters() if then == "repair" else ():
                each.grad.nan_to_num_()
            optimizer.step()
    assert sites(watch) == [("divbyzero", "return (x * 0 + shift).sqrt()")]


def test_no_activation_is_kept_alive():
    with watching() as watch:
        activation = put(0.0, 0.0).log()
        storage = weakref.ref(activation.untyped_storage())
        result = activation * 2
        del activation
        gc.collect()
        assert storage() is None
    assert (len(watch.faults), result.isinf().all()) == (1, True)


@simulated
def test_nothing_is_launched_or_read_while_a_graph_is_captured(monkeypatch):
    model, x = around(torch.relu), put(1.0, 2.0, 3.0, 4.0)

    def cost():
        before = accelerator.kernels.value, accelerator.waits.value
        model.zero_grad()
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return accelerator.kernels.value - before[0], accelerator.waits.value - before[1]

    plain = cost()
    with watching() as watch:
        monkeypatch.setattr(accelerator.module, "is_capturing", True)
        assert cost() == plain
        monkeypatch.undo()
    assert watch.unwatched == [f"the inside of captured {DEVICE} graphs"]


# Ops outside any model


def test_the_exception_waits_for_the_program_to_wait_and_has_the_element():
    x, progress = put(1.0, 0.0), []
    with pytest.raises(fptrap.FloatingPointFault) as error, watching("raise"):
        y = x.log()
        z = y * 0
        progress.append("launched")
        z.sum().item()
        progress.append("went on")
    fault = error.value.fault
    assert progress == ["launched"]
    assert (fault.location.source.strip(), fault.expression) == ("y = x.log()", "log(0.0)")
    assert fault.result.first == (1,)


def test_a_large_tensor_that_is_gone_still_has_its_op():
    with watching() as watch:
        total = torch.zeros(100_000).to(DEVICE).log().sum()
    assert [(each.kind, each.operation) for each in watch.faults] == [("divbyzero", "aten::log")]
    assert total.isinf()


def test_a_long_run_of_ops_is_read_on_the_way_and_loses_nothing():
    x = put(1.0, 1.0)
    with watching() as watch:
        for number in range(2500):
            x / (number - 1024)
    assert [(fault.kind, fault.count) for fault in watch.faults] == [("divbyzero", 1)]


def test_repairs_are_contained_and_one_that_comes_too_late_is_not():
    degree = put(2.0, 0.0)
    with watching() as watch:
        scale = degree.pow(-0.5)
        if scale.isinf().any():
            scale[scale == math.inf] = 0
        degree.log().softmax(0)
        late = 1 / degree
        total = late.sum()
        late.nan_to_num_()
    assert sites(watch) == [("divbyzero", "late = 1 / degree")]
    assert len(watch.contained) >= 2 and total.isinf()


@pytest.mark.parametrize("upload", ["at once", "later"])
@pytest.mark.parametrize("is_repaired", [False, True])
def test_a_nan_from_numpy_keeps_its_origin_on_the_device(upload, is_repaired):
    model, array = around(torch.relu), np.zeros((2, 4), "f4")
    with watching() as watch, pytest.warns(RuntimeWarning):
        share = array / array
        x = torch.tensor(share, device=DEVICE) if upload == "at once" else torch.from_numpy(share)
        x = x.to(DEVICE)
        model(x.nan_to_num() if is_repaired else x).sum().backward()
    assert sites(watch) == [("invalid", "share = array / array")] * (not is_repaired)
    outcomes = [each.outcome for each in watch.faults + watch.contained]
    assert ("repaired" if is_repaired else "escaped") in outcomes


@pytest.mark.parametrize("show", [repr, "{:.2f}".format])
def test_a_nan_that_is_printed_has_escaped(show):
    x = put(0.0, 1.0)
    with watching() as watch:
        show((x / x).sum())
    assert [(each.outcome, each.fate) for each in watch.faults] == [("escaped", "printed")]


def test_a_nan_that_argmax_hides_is_a_fault():
    x = put(0.0, 1.0)
    with watching() as watch:
        share = x / x
        share.argmax().item()
    assert sites(watch) == [("invalid", "share = x / x")]


def test_the_clean_part_of_a_bad_tensor_explains_nothing():
    data = put([math.nan, 1.0], [-1.0, 4.0])
    with watching() as watch:
        data + 1
        data[0].sqrt()
        data[1].sqrt()
    assert sites(watch) == [("invalid", "data[1].sqrt()")]


def test_every_result_of_a_foreach_op_is_seen():
    tensors = [put(1.0).half(), put(6e4, 6e4).half()]
    with watching() as watch:
        torch.stack(torch._foreach_norm(tensors)).sum().item()
    assert [(each.kind, each.operation) for each in watch.faults] == [
        ("overflow", "aten::_foreach_norm")
    ]


@pytest.mark.parametrize(("start", "end"), [(DEVICE, "cpu"), ("cpu", DEVICE), (DEVICE, DEVICE)])
def test_a_graph_may_span_host_and_device(start, end):
    x = torch.tensor([0.0, 1.0]).to(start).requires_grad_()
    with watching() as watch:
        y = x.sqrt()
        y.to(end).sum().backward()
    assert sites(watch) == [("divbyzero", "y = x.sqrt()")]
    assert watch.faults[0].details["node"] == "SqrtBackward0"


@simulated
def test_a_gradient_that_a_custom_kernel_spoils_touches_no_weight():
    weight = put(1.0, 2.0).requires_grad_()
    optimizer, weight.grad = torch.optim.SGD([weight], 0.1), put(0.0, 0.0)
    with pytest.raises(fptrap.FloatingPointFault), watching("raise"):
        for value in (1.0, math.nan):
            ctypes.c_float.from_address(weight.grad.data_ptr()).value = value
            optimizer.step()
    assert weight.isfinite().all()


# Replay


def test_a_birth_inside_a_model_has_the_facts_of_one_on_the_cpu():
    model = around(logarithm)
    with watching() as watch:
        step(model, torch.optim.SGD(model.parameters()))
    fault = watch.faults[0]
    assert sites(watch)[0] == ("divbyzero", "return (x * 0).log()")
    assert (fault.operation, fault.details["module"]) == ("aten::log", "1 (Lambda)")
    assert fault.expression in ("log(0.0)", "log(-0.0)")
    assert (fault.result.shape, fault.when["step"]) == ((3, 4), "1")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_covered(mode):
    model = around(logarithm)
    with watching() as watch, mode():
        model(put(1.0, 2.0, 3.0, 4.0)).argmax().item()
    assert sites(watch)[0] == ("divbyzero", "return (x * 0).log()")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_birth_inside_a_model_is_raised_before_the_step(monkeypatch, reentrant):
    monkeypatch.setattr(Checkpointed, "reentrant", reentrant)
    model = nn.Sequential(nn.Linear(4, 4), Checkpointed(around(root))).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(fptrap.FloatingPointFault) as error, watching("raise"):
        step(model, optimizer)
    fault = error.value.fault
    assert (fault.kind, fault.details["node"]) == ("divbyzero", "SqrtBackward0")
    assert fault.forward.source.strip() == "return (x * 0).sqrt()"
    assert fault.location.source.strip() == "loss.backward()"
    assert all(each.isfinite().all() for each in model.parameters())


def test_the_replay_draws_the_same_dropout():
    def invert_kept(x):
        return 1 / F.dropout(torch.ones_like(x), 0.02)

    model, x = Lambda(invert_kept), torch.ones(8).to(DEVICE)
    with watching() as watch:
        while (y := model(x)).isfinite().all():
            pass
    assert watch.faults[0].result.first == (int(y.argmax()),)


def test_a_weight_that_was_bad_is_named():
    model = around(F.silu)
    model[0].weight.data[1, 2] = math.nan
    with watching() as watch:
        step(model, torch.optim.SGD(model.parameters()))
    [fault] = watch.faults
    assert fault.kind == "nonfinite"
    assert "0.weight" in watch.report()


def test_a_bad_weight_that_ends_inference_with_an_exception_is_named():
    model, weight = around(F.silu), torch.ones(4, 4)
    with pytest.raises(ValueError), watching() as watch, torch.no_grad():
        weight[1, 2] = math.nan
        model[0].load_state_dict({"weight": weight}, strict=False)
        torch.distributions.Categorical(logits=model(put(1.0, 2.0, 3.0, 4.0)))
    assert sites(watch) == [("nonfinite", "weight[1, 2] = math.nan")]
    assert watch.faults[0].details["parameter"] == "0.weight"


def test_a_bad_sample_of_a_data_set_on_the_device_is_named():
    model, inputs = around(F.silu), torch.ones(12, 4)
    inputs[7, 2] = math.nan
    loader = torch.utils.data.DataLoader(inputs.to(DEVICE), 3)
    optimizer = torch.optim.SGD(model.parameters())
    with watching() as watch:
        for batch in loader:
            print(step(model, optimizer, batch))
    assert [fault.details["sample"] for fault in watch.faults] == ["index 7 of the dataset"]
    assert watch.entries == []


@simulated
def test_a_birth_is_found_before_sampling_from_it_breaks_the_device():
    model = around(logarithm)
    try:
        with watching() as watch, torch.no_grad():
            chances = model(put(1.0, 2.0, 3.0, 4.0)).softmax(0)
            with pytest.raises(RuntimeError):
                chances.multinomial(1)
            accelerator.is_broken.value = 1
    finally:
        accelerator.is_broken.value = 0
    assert watch.faults[0].location.source.strip() == "return (x * 0).log()"


def test_an_overflow_in_half_is_said_to_be_finite_in_float32():
    def square(x):
        return (x * 1000) ** 2 / 1e6

    model = around(square).half()
    with watching() as watch:
        model(put(1.0, 2.0, 3.0, 4.0).half())
    assert sites(watch)[0] == ("overflow", "return (x * 1000) ** 2 / 1e6")
    assert "finite in float32" in reasons(watch.faults[0])


def test_what_a_replay_does_not_show_is_not_reproducible_and_then_watched_op_by_op():
    def flaky(x):
        return x / random.choice([0.0] if random.getstate() == state else [1.0])

    model = Lambda(flaky)
    with watching() as watch:
        for _ in range(2):
            state = random.getstate()
            model(put(1.0)).item()
    assert "not reproducible" in reasons(watch.faults[0])
    assert sites(watch)[1][1].startswith("return x / random")


CALLS, LOG = 0, []


class Stateful(nn.Module):
    """It changes all that a forward pass can, and has a fault in its third call."""

    made = 0

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.register_buffer("cache", torch.zeros(8, 4))
        self.position, self.seen, self.chance = 0, {"losses": []}, random.Random(0)

    def forward(self, x, divisor, past):
        global CALLS
        CALLS, self.position, Stateful.made = CALLS + 1, self.position + 1, Stateful.made + 1
        print("forward", self.chance.random(), random.random())
        logging.getLogger("model").warning("forward")
        self.cache[self.position] = x.detach()[0]
        past.keys = torch.cat([past.keys, x.detach()])
        self.seen["losses"].append(len(LOG)), LOG.append(1)
        y = F.dropout(checkpoint(self.linear, self.norm(x), use_reentrant=False), 0.5)
        return torch.where(y > 0, y, 0.0) * divisor.sqrt() + y.abs().mean() / divisor.clamp(min=1)


@pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["forward", "backward"])
def test_a_run_with_a_replay_ends_as_the_unwatched_one(capsys, caplog, bad):
    class Past:
        keys = torch.zeros(0, 4).to(DEVICE)

    def run():
        global CALLS
        CALLS = Stateful.made = 0
        LOG.clear(), caplog.clear(), random.seed(0), torch.manual_seed(0)
        model, past = Stateful().to(DEVICE), Past()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number in range(6):
            divisor = put(bad if number == 2 else 1.0).requires_grad_()
            model(torch.randn(3, 4).to(DEVICE), divisor, past).sum().backward()
            if number % 2:
                optimizer.step(), optimizer.zero_grad()
        tensors = [*model.state_dict().values(), past.keys, torch.get_rng_state()]
        python = CALLS, Stateful.made, model.position, model.seen, list(LOG), random.random()
        shown = capsys.readouterr().out, len(caplog.records)
        return repr([each.tolist() for each in tensors]), python, shown

    expected = run()
    with watching() as watch:
        assert run() == expected
    assert "divisor.sqrt()" in sites(watch)[0][1], reasons(watch.faults[0])


@pytest.mark.parametrize("effect", ["file", "iterator", "argument"])
def test_what_could_not_be_undone_is_not_replayed(tmp_path, effect):
    file, numbers = tmp_path / "log", itertools.count()

    def writes(x):
        with open(file, "a") as log:
            log.write("x")
        return x.log()

    def counts(x):
        next(numbers)
        return x.log()

    def overwrites(x):
        return x.log_()

    model = Lambda({"file": writes, "iterator": counts, "argument": overwrites}[effect])
    with watching() as watch:
        for _ in range(2):
            model(put(0.0)).item()
    assert "not replayed" in reasons(watch.faults[0])
    assert sites(watch)[1][1].startswith("return x.log")
    assert effect != "file" or file.read_text() == "xx"
    assert effect != "iterator" or next(numbers) == 2


def test_replays_are_bounded_and_repeats_are_counted(monkeypatch):
    from fptrap.adapters.torch import replay

    replays, original = [], replay.run
    monkeypatch.setattr(replay, "run", lambda *a, **k: replays.append(1) or original(*a, **k))
    model = Lambda(logarithm)
    with watching() as watch:
        for _ in range(100):
            model(put(1.0)).item()
    assert ([fault.count for fault in watch.faults], len(replays)) == ([100], 8)


@pytest.mark.parametrize("function", [logarithm, root])
@pytest.mark.parametrize("whole", ["module", "function"])
def test_a_compiled_model_is_replayed_eagerly(function, whole):
    model = around(function)
    compiled = torch.compile(
        model if whole == "module" else lambda x: model(x), backend="aot_eager"
    )
    with watching() as watch:
        compiled(torch.ones(3, 4).to(DEVICE)).sum().backward()
    assert sites(watch)[0][1].startswith("return (x * 0).")


def test_the_saved_step_brings_the_fault_back(tmp_path):
    def invert_kept(x):
        return x / F.dropout(torch.ones_like(x), 0.02)

    model = around(invert_kept)
    fresh, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    with watching(save=str(tmp_path)):
        while math.isfinite(step(model, optimizer)):
            pass
    saved = torch.load(min(tmp_path.glob("*divbyzero/step.pt")), weights_only=True)
    fresh.load_state_dict(saved["weights"])
    torch.get_device_module(DEVICE).set_rng_state(saved["random"][DEVICE])
    assert all(each.isfinite().all() for each in fresh.parameters())
    assert not fresh(saved["args"][0].to(DEVICE)).isfinite().all()


# A device that has failed


@simulated
def test_the_programs_own_error_after_a_device_side_assert_is_not_replaced():
    x = put(1.0)
    try:
        with pytest.raises(KeyError), watching("raise") as watch:
            x * 2
            accelerator.is_broken.value = 1
            raise KeyError
    finally:
        accelerator.is_broken.value = 0
    assert ["has failed" in gap for gap in watch.unwatched] == [True]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_block_in_a_forked_child_leaves_the_device_alone():
    with watching():
        put(1.0) * 2
        if not (child := os.fork()):
            status = 1
            try:
                with watching() as watch:
                    nn.Identity()(torch.zeros(1)).log()
                status = 7 * (sites(watch)[0][0] == "divbyzero")
            finally:
                os._exit(status)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize("then", ["forward", "nothing", "overwritten"])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_late_step_that_spoils_a_weight_is_blamed(then, foreach):
    model = around(torch.tanh)
    optimizer = torch.optim.SGD(model.parameters(), foreach=foreach)
    with watching() as watch:
        for number in range(1, 12):
            model(torch.randn(3, 4).to(DEVICE)).mul(1e4).sum().backward()
            optimizer.param_groups[0]["lr"] = 1e38 if number == 11 else 1e-9
            optimizer.step()
        if then == "forward":
            step(model, optimizer)
        if then == "overwritten":
            model[2].bias.data.copy_(model[2].bias.data.clone())
    assert sites(watch)[0] == ("overflow", "optimizer.step()")
    assert watch.faults[0].details["step"] == "11 (SGD)"


def test_a_step_is_not_blamed_for_a_bad_weight_that_is_copied_in_later():
    model = around(torch.tanh)
    optimizer = torch.optim.SGD(model.parameters())
    with watching() as watch:
        for _ in range(11):
            step(model, optimizer)
        model[2].bias.data.copy_(put(0.0, 1.0).log())
        step(model, optimizer)
    assert sites(watch)[0] == ("divbyzero", "model[2].bias.data.copy_(put(0.0, 1.0).log())")
    assert all(line != "optimizer.step()" for _, line in sites(watch))


def test_what_a_collection_runs_does_not_stop_a_replay(tmp_path, request):
    def finalize(*_):
        (tmp_path / "closed").write_text("")

    def wasteful(x):
        [[] for _ in range(20_000)]
        return logarithm(x)

    gc.callbacks.append(finalize)
    request.addfinalizer(lambda: gc.callbacks.remove(finalize))
    with watching() as watch:
        around(wasteful)(put(1.0, 2.0, 3.0, 4.0)).sum().item()
    assert sites(watch)[0] == ("divbyzero", "return (x * 0).log()")
