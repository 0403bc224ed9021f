"""What a checkpoint holds, what it refuses, and what its files look like."""

import json
import math
import os
import pwd
import re
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch._lazy import ts_backend
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import isograd
from ranks import run_ranks

FIXTURES = Path(__file__).parents[1] / "checkpoint/fixtures"


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def parts_of(path):
    return sorted(path.glob("parts-*/*.safetensors"))


def export(*paths):
    return subprocess.run(
        ["isograd", "export", *paths], capture_output=True, text=True, check=False
    )


def check_fixture(path, has_table=True):
    model = nn.ModuleDict({"embed": nn.Embedding(13, 5), "head": nn.Linear(5, 13)})
    model.head.weight = model.embed.weight
    model.register_buffer("seen", torch.tensor(0))
    model.table = nn.Module()
    model.table.register_buffer("weight", torch.zeros(41, 100, dtype=torch.uint8))
    optimizer = torch.optim.Adam(model.parameters())
    extra = isograd.load(path, model, optimizer)

    for parameter in model.parameters():
        values = torch.arange(float(parameter.numel())).view_as(parameter)
        state = {"step": torch.tensor(1.0), "exp_avg": values / 2, "exp_avg_sq": values**2 / 4}
        assert_same(parameter.data, values)
        assert_same(optimizer.state[parameter], state)
    assert model.seen == 7
    table = torch.arange(4100).view(41, 100).remainder(251).byte()
    assert_same(model.table.weight, table if has_table else torch.zeros_like(table))
    assert optimizer.param_groups[0]["lr"] == 0.125
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
    assert_same(extra.pop("mask"), torch.tensor([[True], [False]]))
    assert extra == {"step": 1, "best": math.inf, 3: ("é", None, True), "losses": [0.5, 2.0]}
    states = [[rank, torch.full((2,), rank)] for rank in range(3)]
    assert_same(isograd.load_rank_states(path), states)


def test_loads_version_1():
    check_fixture(FIXTURES / "version-1")


def test_loads_version_2():
    check_fixture(FIXTURES / "version-2", has_table=False)


def test_loads_version_3():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3))
    optimizer = torch.optim.Adam(model.parameters())
    isograd.load(FIXTURES / "version-3", model, optimizer)
    for parameter in model.parameters():
        values = torch.arange(float(parameter.numel())).view_as(parameter)
        state = {"step": torch.tensor(1.0), "exp_avg": values / 2, "exp_avg_sq": values**2 / 4}
        assert_same(parameter.data, values)
        assert_same(optimizer.state[parameter], state)
    assert isograd.load_rank_states(FIXTURES / "version-3") == [0, 1, 2, 3]


def test_loads_what_cpp_saves(tmp_path):
    subprocess.run(["isograd", "run", "-n", "3", "resave_fixture", tmp_path], check=True)
    check_fixture(tmp_path)


def test_values_keep_their_types_and_order(tmp_path):
    numbers = [1, 1.0, True, -0.0, 0.1, 5e-324, 1e308, math.nan, -math.inf, -(2**63), 2**127]
    extra = {"z": numbers, 1: (), "1": [[], {}, (None,)], "tensor": '\0"\\é😀', "a": {"tuple": [2]}}
    isograd.save(tmp_path, extra=extra, rank_state=extra)
    assert repr(isograd.load(tmp_path)) == repr(extra)
    assert repr(isograd.load_rank_states(tmp_path)) == repr([extra])


def test_a_scheduler_resumes(tmp_path):
    def make():
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)

    model, optimizer, scheduler = make()
    optimizer.step()
    scheduler.step()
    isograd.save(tmp_path, model, optimizer, scheduler.state_dict())
    model, optimizer, scheduler = make()
    scheduler.load_state_dict(isograd.load(tmp_path, model, optimizer))
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_tensors_of_every_dtype_come_back_from_files_that_safetensors_opens(tmp_path):
    names = (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float8_e4m3fn float8_e4m3fnuz "
        "float8_e5m2 float8_e5m2fnuz float8_e8m0fnu bfloat16 float16 float32 float64 complex32 "
        "complex64 complex128"
    )
    extra = {name: torch.arange(6.0).view(2, 3).to(getattr(torch, name)) for name in names.split()}
    extra |= {"empty": torch.empty(2, 0), "expanded": torch.tensor(3).expand(2, 2)}
    extra |= {"conjugate": torch.tensor([1j]).conj(), "stepped": torch.arange(9)[1::2]}
    isograd.save(tmp_path, extra=extra)

    stored = safetensors.torch.load_file(parts_of(tmp_path)[0])
    for name, loaded in isograd.load(tmp_path).items():
        assert (loaded.dtype, loaded.shape) == (extra[name].dtype, extra[name].shape)
        assert loaded.tolist() == extra[name].tolist()
        assert stored[f"extra['{name}']"].view(loaded.dtype).flatten().tolist() == (
            loaded.flatten().tolist()
        )


def large(seed, order=(0, 1, 2)):
    """Its tensor has several blocks, which end in the middle of rows."""
    values = torch.randn(7, 331, 401, generator=torch.Generator().manual_seed(seed))
    strided = torch.empty_permuted(values.shape, order).copy_(values)
    return nn.ParameterDict({"large": strided, "tied": torch.ones(2)})


def test_ranks_share_the_writing_in_row_major_order(tmp_path):
    path, world = tmp_path / "checkpoint", lambda: dist.group.WORLD
    run_ranks(3, lambda rank: isograd.save(path, large(0, (2, 0, 1)), process_group=world()))
    pieces = [safetensors.torch.load_file(part)["model['large']"] for part in parts_of(path)]
    assert [len(piece) for piece in pieces] == [309706, 309706, 309705]
    assert_same(torch.cat(pieces), large(0).large.data.flatten())

    model = large(1, (1, 2, 0)).double()
    isograd.load(path, model)
    assert_same(model.state_dict(), large(0).double().state_dict())
    assert export(path, tmp_path / "export").returncode == 0
    assert_same(safetensors.torch.load_file(tmp_path / "export"), large(0).state_dict())


def test_different_replicas_are_not_mixed(tmp_path, capfd):
    run_ranks(3, lambda rank: isograd.save(tmp_path, large(rank), process_group=dist.group.WORLD))
    assert "ranks have different parameters" in capfd.readouterr().err
    model = large(5)
    isograd.load(tmp_path, model)
    assert_same(model.state_dict(), large(0).state_dict())


@pytest.mark.parametrize(("weight", "state"), [(1, 0), (0, 1), (0, 0)])
def test_a_difference_in_the_last_element_is_noticed(tmp_path, capfd, weight, state):
    def make(weight, state):
        model = large(0)
        optimizer = torch.optim.SGD(model.parameters())
        momentum = optimizer.state[model.large]["momentum_buffer"] = torch.zeros_like(model.large)
        model.large.data[-1, -1, -1], momentum[-1, -1, -1] = weight, state
        return model, optimizer

    def run(rank):
        isograd.save(tmp_path, *make(rank * weight, rank * state), process_group=dist.group.WORLD)

    run_ranks(2, run)
    assert ("different parameters or optimizer states" in capfd.readouterr().err) == weight + state
    model, optimizer = make(7, 7)
    isograd.load(tmp_path, model, optimizer)
    assert model.large[-1, -1, -1] == 0
    assert not optimizer.state[model.large]["momentum_buffer"].any()


def test_edits_to_gathered_weights_are_saved(tmp_path):
    def run(rank):
        model = nn.Linear(90, 90)
        optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.SGD)
        wrapped = isograd.ShardedDataParallel(model, optimizer, [model])
        with torch.no_grad(), wrapped.gathered():
            model.weight.copy_(torch.arange(8100.0).view(90, 90))
            isograd.save(tmp_path, wrapped)

    run_ranks(2, run)
    model = nn.Linear(90, 90)
    isograd.load(tmp_path, model)
    assert_same(model.weight.data, torch.arange(8100.0).view(90, 90))


def test_a_newer_pipeline_over_the_same_tensors_does_not_change_what_is_saved(tmp_path, capfd):
    def run(rank):
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        model[1].weight = model[0].weight
        older = isograd.Pipeline(model, nn.functional.mse_loss, stages=2)
        newer = isograd.Pipeline(model, nn.functional.mse_loss, stages=1)
        for name, pipeline in {"older": older, "newer": newer}.items():
            isograd.save(tmp_path / name, pipeline, torch.optim.SGD(pipeline.parameters()))

    run_ranks(2, run)
    assert "different parameters" not in capfd.readouterr().err
    for name in ("older", "newer"):
        manifest = json.loads((tmp_path / name / "manifest.json").read_text())
        assert manifest["optimizer"]["groups"][0]["parameters"] == ["0.weight"]


def test_only_what_is_asked_for_is_read(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.bias]["momentum_buffer"] = torch.tensor([1234.5, 0])
    isograd.save(tmp_path, model, optimizer, extra=3)
    (part,) = parts_of(tmp_path)
    part.write_bytes(part.read_bytes().replace(torch.tensor(1234.5).numpy().tobytes(), b"oops"))
    assert isograd.load(tmp_path, model) == 3
    with pytest.raises(isograd.Error, match=r"checksum of optimizer\['bias'\]\['momentum_buffer"):
        isograd.load(tmp_path, model, optimizer)


@pytest.mark.parametrize(
    ("backend", "wrapper"),
    [("isograd", isograd.DistributedDataParallel), ("gloo", nn.parallel.DistributedDataParallel)],
)
def test_wrappers_give_the_group_and_leave_the_names(tmp_path, backend, wrapper):
    def run(rank):
        model = nn.Sequential(torch.compile(nn.Linear(2, 2)), checkpoint_wrapper(nn.Linear(2, 2)))
        wrapped = torch.compile(wrapper(model))
        isograd.save(tmp_path, wrapped, extra=rank, rank_state=rank)
        assert isograd.load(tmp_path, wrapped) == 0

    run_ranks(2, run, backend=backend)
    assert isograd.load_rank_states(tmp_path) == [0, 1]
    names = json.loads((tmp_path / "manifest.json").read_text())["model"]
    assert set(names) == {"0.weight", "0.bias", "1.weight", "1.bias"}


class Remembering(nn.Linear):
    def __init__(self, memory):
        super().__init__(1, 1)
        self.memory = memory
        self.register_buffer("cache", torch.rand(1), persistent=False)

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


def test_extra_state_is_restored_and_caches_are_not(tmp_path):
    memories = [{"count": 3}, torch.arange(4)]
    isograd.save(tmp_path, nn.Sequential(*map(Remembering, memories)))
    model = nn.Sequential(Remembering(None), Remembering(torch.zeros(1)))
    cache = model[0].cache.clone()
    isograd.load(tmp_path, model)
    assert_same([layer.memory for layer in model], memories)
    assert_same(model[0].cache, cache)


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_resumes(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(3, 4))
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        return quantization.prepare_qat(model)

    saved, model = make(), make()
    saved(torch.randn(5, 3))
    saved[0].weight_fake_quant.activation_post_process.eps.fill_(0.001)
    isograd.save(tmp_path, saved)
    isograd.load(tmp_path, model)
    assert_same(model.state_dict(), saved.state_dict())
    batch = torch.randn(5, 3)
    assert_same(model(batch), saved(batch))


class Growing(nn.Module):
    """Replaces both buffers in a hook, by the length of one."""

    def __init__(self, length):
        super().__init__()
        self.grow(length)
        self.register_load_state_dict_pre_hook(
            lambda module, state, prefix, *_: module.grow(len(state[f"{prefix}keys"]))
        )

    def grow(self, length):
        self.length = length
        self.keys, self.values = nn.Buffer(torch.rand(length)), nn.Buffer(torch.rand(length, 2))


def test_a_buffer_is_resized_only_by_its_module_and_only_if_all_else_fits(tmp_path):
    def make(length, features):
        return nn.Sequential(Growing(length), nn.BatchNorm1d(features, affine=False))

    saved, model = make(5, 3), make(1, 2)
    isograd.save(tmp_path, saved)
    before = model[0].keys.clone()
    with pytest.raises(isograd.UsageError, match=r"'1.running_mean' is \[2\] .* saved as \[3\]"):
        isograd.load(tmp_path, model)
    assert model[0].length == 1
    assert_same(model[0].keys, before)

    model[1] = nn.BatchNorm1d(3, affine=False)
    keys = model.double()[0].keys
    isograd.load(tmp_path, model)
    assert model[0].length == 5
    assert model[0].keys is keys
    assert_same(model.state_dict(), saved.double().state_dict())


def test_hooks_may_return_views_but_not_copies(tmp_path):
    def hooked(change):
        model = nn.Linear(2, 2)
        model._register_state_dict_hook(
            lambda _, state, *rest: state.update(bias=change(model.bias))
        )
        return model

    saved, model = hooked(torch.detach), hooked(torch.detach)
    isograd.save(tmp_path, saved)
    isograd.load(tmp_path, model)
    assert_same(model.bias, saved.bias)
    for call in (isograd.save, isograd.load):
        with pytest.raises(isograd.UsageError, match="'bias' in the model's state_dict"):
            call(tmp_path, hooked(torch.clone))


def test_a_model_may_be_on_another_device(tmp_path):
    def run(rank):
        ts_backend.init()
        isograd.save(tmp_path, large(0).to("lazy"))
        model = large(1).to("lazy")
        isograd.load(tmp_path, model)
        assert_same(model.large.cpu(), large(0).large)

    run_ranks(1, run)


def test_autograd_notices_a_load(tmp_path):
    model = nn.Linear(2, 2)
    isograd.save(tmp_path, model)
    loss = model.weight.square().sum()
    isograd.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_misfit_is_named_and_changes_nothing(tmp_path):
    def make(**changes):
        return nn.ParameterDict({"a": torch.rand(2), "b": torch.rand(2)} | changes)

    def adam(model, *groups):
        return torch.optim.Adam([{"params": [model[name] for name in each]} for each in groups])

    def refused(message, model, optimizer=None):
        before = model.a.clone()
        with pytest.raises(isograd.UsageError, match=re.escape(message)):
            isograd.load(tmp_path, model, optimizer)
        assert_same(model.a, before)

    model = make()
    isograd.save(tmp_path, model, adam(model, "a", "b"))
    model = make()
    refused("has 'c', which the saved one lacks", make(c=torch.rand(1)))
    refused("lacks 'b', which the saved one has", nn.ParameterDict({"a": torch.rand(2)}))
    refused("'b' is [3] float32 in the model, but was saved as [2] float32", make(b=torch.rand(3)))
    refused("'b' is [2] int64", make(b=nn.Parameter(torch.arange(2), requires_grad=False)))
    refused("ties 'b' to 'a'", make(a=model.a, b=model.a))
    refused("meta device", make(b=torch.empty(2, device="meta")))
    refused("'b' is lazy", make(b=nn.UninitializedParameter()))
    refused("is SGD, but the saved one is Adam", model, torch.optim.SGD(model.parameters()))
    refused("groups is 1, but was saved as 2", model, adam(model, "ab"))
    refused("group 0 has 'b', which the saved one lacks", model, adam(model, "b", "a"))
    refused("is not in the model", model, adam(make(), "a", "b"))
    isograd.save(tmp_path, make())
    refused("saved without an optimizer", model, adam(model, "a", "b"))
    isograd.save(tmp_path)
    refused("saved without a model", model)
    with pytest.raises(isograd.UsageError, match="Give the model too"):
        isograd.save(tmp_path, optimizer=adam(model, "ab"))


def test_one_ranks_mistake_reaches_all_and_the_job_goes_on(tmp_path):
    def run(rank):
        def refused(message, call, path="checkpoint", model=None, **more):
            with pytest.raises(isograd.UsageError, match=message):
                call(tmp_path / path, model, process_group=dist.group.WORLD, **more)

        odd = rank == 2
        refused(r"rank 2: rank_state\[0\]", isograd.save, rank_state=[object() if odd else 0])
        refused("rank 2: This rank does not see the folder", isograd.save, path=str(odd))
        refused(r"rank 2: model\['weight'\] is \[1, 2\]", isograd.save, model=nn.Linear(1 + odd, 1))
        refused("rank 0: There is no checkpoint", isograd.load)
        refused("one called save and the other load", isograd.load if odd else isograd.save)
        assert not any(tmp_path.iterdir())

        isograd.save(tmp_path / "checkpoint", nn.Linear(1, 1), process_group=dist.group.WORLD)
        model = nn.Linear(1 + odd, 1)
        nn.init.constant_(model.bias, 9)
        refused("load failed on rank 2: .* does not fit", isograd.load, model=model)
        assert model.bias == 9

    run_ranks(3, run)


@pytest.mark.parametrize("name", ["", "notes.txt", "manifest.json"])
def test_a_path_that_holds_something_else_is_left_alone(tmp_path, name):
    file = tmp_path / "path" / name
    file.parent.mkdir(exist_ok=True)
    file.write_text("{}")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(isograd.UsageError, match="Will not save"):
        isograd.save(tmp_path / "path")
    assert set(tmp_path.rglob("*")) == before
    assert file.read_text() == "{}"


def test_a_url_is_refused_and_a_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model = nn.Linear(1, 1)
    isograd.save("~/run", model, extra=1, rank_state=2)
    assert isograd.load("~/run/", model) == 1
    assert isograd.load_rank_states("~/run") == [2]
    assert export("~/run", "~/export").returncode == 0
    assert {path.name for path in (tmp_path / "home").iterdir()} == {"run", "export"}
    user = pwd.getpwuid(os.getuid())
    from_home = os.path.relpath(tmp_path / "home/run", os.path.realpath(user.pw_dir))
    assert isograd.load(f"~{user.pw_name}/{from_home}") == 1

    for call in (isograd.save, isograd.load, isograd.load_rank_states):
        for url in ("s3://bucket/run", Path("s3://bucket/run")):
            with pytest.raises(isograd.UsageError, match="is a URL"):
                call(url)
    assert "is a URL" in export("~/run", "s3://bucket/export").stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "home"]
    for path in (tmp_path / "s3:/run", Path("~no such user"), Path("at 12:30/run")):
        isograd.save(path)
        assert (path / "manifest.json").exists()


def test_files_beside_a_checkpoint_survive_its_replacement(tmp_path):
    path = tmp_path / "new/folders"
    isograd.save(f"{path}/", extra=1)
    (old,) = parts_of(path)
    kept = [path / "tokenizer.json", old.with_name("notes.txt"), tmp_path / old.name]
    for file in kept:
        file.touch()
    (path / f"parts-{'0' * 32}").symlink_to(tmp_path)
    isograd.save(path, extra=2)
    assert isograd.load(path) == 2
    assert all(file.exists() for file in kept)
    assert not old.exists()


def test_export_replaces_only_an_export_and_only_with_a_whole_one(tmp_path):
    path, file, other = tmp_path / "checkpoint", tmp_path / "export", tmp_path / "other"
    safetensors.torch.save_file({"a": torch.ones(1)}, other)
    for _ in range(2):
        model = nn.Linear(2, 2)
        isograd.save(path, model)
        assert export(path, file).returncode == 0
    assert "neither a new file nor an earlier export" in export(path, other).stderr

    (part,) = parts_of(path)
    part.write_bytes(part.read_bytes().replace(model.bias.detach().numpy().tobytes(), bytes(8)))
    result = export(path, file)
    assert result.returncode == 1
    assert "is damaged" in result.stderr
    assert_same(safetensors.torch.load_file(file), model.state_dict())
    assert set(tmp_path.iterdir()) == {path, file, other}
