"""Weights as safetensors, in and out, and checkpoints that leave out the frozen ones."""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, load_model, save_file
from torch import nn

import isograd
from isograd import _C
from ranks import run_ranks
from sharded import WIDTH, Stack, loss_of, wrap

FIXTURE = Path(__file__).parents[1] / "checkpoint/fixtures/version-1"
INDEX = "model.safetensors.index.json"


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def export(*arguments):
    return subprocess.run(
        ["isograd", "export", *arguments], capture_output=True, text=True, check=False
    )


def write_shards(folder, state):
    """One shard for each tensor."""
    folder.mkdir(exist_ok=True)
    shards = {name: f"{name}.safetensors" for name in state}
    for name, shard in shards.items():
        save_file({name: state[name]}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    model[2].weight = model[0].weight
    return model


def copies_of(model, without=""):
    return {name: each.clone() for name, each in model.state_dict().items() if name != without}


def test_the_reader_fills_any_range_in_any_dtype(tmp_path):
    large = torch.randn(3, 400_000).bfloat16()
    state = {"large": large, "scalar": torch.tensor(3), "empty": torch.empty(0, 2)}
    reader = _C.SafetensorsReader(write_shards(tmp_path, state))
    assert reader.tensors() == {name: (each.dtype, [*each.shape]) for name, each in state.items()}
    out = torch.empty(1_100_000)
    reader.read("large", 7, out)
    assert_same(out, large.flatten()[7:][: len(out)].float())
    reader.read("empty", 0, out[:0])
    for name, begin, message in [
        ("large", -1, "lacks"),
        ("large", 100_001, "lacks"),
        ("x", 0, "no"),
    ]:
        with pytest.raises(isograd.UsageError, match=message):
            reader.read(name, begin, out)


@pytest.mark.parametrize("change", ["replace", "edit", "remove"])
def test_the_reader_notices_a_changed_file(tmp_path, monkeypatch, change):
    file = tmp_path / "weights"
    save_file({"a": torch.ones(2)}, file)
    os.utime(file, (0, 0))
    monkeypatch.chdir(tmp_path)
    reader = _C.SafetensorsReader("weights")
    monkeypatch.chdir("/")
    reader.read("a", 0, torch.empty(2))
    if change == "replace":
        save_file({"a": torch.zeros(2)}, tmp_path / "other")
        os.utime(tmp_path / "other", (0, 0))
        (tmp_path / "other").replace(file)
    elif change == "edit":
        file.write_bytes(file.read_bytes()[:-1] + b"\0")
    else:
        file.unlink()
    with pytest.raises(isograd.UsageError, match="changed or removed since it was opened"):
        reader.read("a", 0, torch.empty(2))


def test_every_layout_loads_a_tied_weight_from_any_of_its_names(tmp_path):
    expected = copies_of(tied(0).bfloat16().float())
    paths = [
        write_shards(tmp_path / str(index), copies_of(tied(0).bfloat16(), without))
        for index, without in enumerate(["", "0.weight", "2.weight"])
    ]
    untied = copies_of(tied(0))
    untied["2.weight"][-1, -1] += 1
    save_file(untied, tmp_path / "untied")
    save_file(expected | {"more": torch.ones(1)}, tmp_path / "more")
    save_file(copies_of(tied(0), "1.bias"), tmp_path / "fewer")

    def layouts():
        for level in (1, 2, 3):
            module = tied(1)
            optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD)
            yield (
                isograd.ShardedDataParallel(module, optimizer, [module])
                if level == 3
                else wrap(module, optimizer, level)
            )
        for shared in ("replicate", "transmit"):
            yield isograd.Pipeline(tied(1), nn.functional.mse_loss, 3, shared=shared)

    def run(rank):
        for path in paths:
            for model in layouts():
                state = getattr(model, "module", model).state_dict
                before = {name: each.clone() for name, each in state().items()}
                refusals = {"untied": "ties", "more": "lacks 'more'", "fewer": "has '1.bias'"}
                for name, message in refusals.items():
                    with pytest.raises(isograd.UsageError, match=message):
                        isograd.load(tmp_path / name, model)
                assert_same(state(), before)
                assert isograd.load(path, model) is None
                assert_same(state(), {name: expected[name] for name in before})

    run_ranks(3, run)


def test_a_rank_reads_only_its_share(tmp_path):
    save_file(nn.Linear(1500, 1000).state_dict(), tmp_path / "model.safetensors")

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def run(rank):
        module = nn.Linear(1500, 1000)
        optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD)
        model = isograd.ShardedDataParallel(module, optimizer, [module])
        before = bytes_read()
        isograd.load(tmp_path, model)
        assert 1.9e6 < bytes_read() - before < 2.2e6

    if not Path("/proc/self/io").exists():
        pytest.skip("This kernel does not count the bytes that a process reads.")
    run_ranks(3, run)


def test_ranks_may_have_copies_but_not_other_weights(tmp_path):
    for name, seed in {"0": 0, "1": 0, "other": 2}.items():
        save_file(copies_of(tied(seed)), tmp_path / name)

    def run(rank):
        model, world = tied(1), dist.group.WORLD
        with pytest.raises(isograd.UsageError, match="other weights than the first rank sees"):
            isograd.load(tmp_path / ["0", "other"][rank], model, process_group=world)
        isograd.load(tmp_path / str(rank), model, process_group=world)
        assert_same(model.state_dict(), tied(0).state_dict())

    run_ranks(2, run)


def test_a_cache_of_links_loads_and_the_single_file_comes_first(tmp_path):
    blobs = write_shards(tmp_path / "blobs", copies_of(tied(0)))
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    save_file(copies_of(tied(2)), tmp_path / "single")
    model = tied(1)
    isograd.load(snapshot, model)
    assert_same(model.state_dict(), tied(0).state_dict())
    (snapshot / "model.safetensors").symlink_to(tmp_path / "single")
    isograd.load(snapshot, model)
    assert_same(model.state_dict(), tied(2).state_dict())
    isograd.load(snapshot / INDEX, model)
    assert_same(model.state_dict(), tied(0).state_dict())


def test_foreign_and_damaged_files_change_nothing(tmp_path):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    before = copies_of(model)
    folder = write_shards(tmp_path / "model", saved.state_dict())
    shard = folder / "weight.safetensors"
    whole = shard.read_bytes()
    (tmp_path / "outside").write_bytes(whole)

    def refused(message, path=folder, optimizer=None, error=isograd.UsageError):
        with pytest.raises(error, match=re.escape(message)):
            isograd.load(path, model, optimizer)
        assert_same(model.state_dict(), before)

    def index_with(name):
        weight_map = {"bias": "bias.safetensors", "weight": name}
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))

    refused("Leave the optimizer out", optimizer=torch.optim.SGD(model.parameters()))
    refused("it has no manifest.json, model.safetensors or", tmp_path)
    for name in ("../outside", str(tmp_path / "outside"), "..", "", f"{shard.name}\0", 1):
        index_with(name)
        refused("not the name of a file in the same folder")
    index_with("bias.safetensors")
    refused("puts weight in bias.safetensors, which lacks it", error=isograd.Error)
    index_with("absent")
    refused("No such file", error=isograd.Error)
    index_with(shard.name)

    torch.save(saved.state_dict(), shard)
    refused("is not a safetensors file")
    shard.write_bytes(whole[:-1])
    refused("ends before the end of weight", error=isograd.Error)
    shard.write_bytes(whole.replace(b"[2,2]", b"[2,3]"))
    refused("but has 16 bytes", error=isograd.Error)
    shard.write_bytes(whole.replace(b'"F32"', b'"F4" '))
    refused('the dtype "F4"')
    shard.write_bytes(whole.replace(b"F32", b"I32"))
    refused("was saved as [2, 2] int32")
    save_file(saved.state_dict(), shard)
    refused("bias is in", error=isograd.Error)


def test_metadata_may_be_null(tmp_path):
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    header = json.dumps({"__metadata__": None, "a": entry}).encode()
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + b"x")
    assert _C.SafetensorsReader(tmp_path / "file").tensors() == {"a": (torch.uint8, [1])}


def test_the_default_export_has_the_bytes_of_the_first_release(tmp_path):
    assert export(FIXTURE, tmp_path / "file").returncode == 0
    digest = hashlib.sha256((tmp_path / "file").read_bytes()).hexdigest()
    assert digest == "50fab620e0ecc8d7f7670b5cb25f18b874b032640aa44cb49de3f9ddff7b6538"


def test_export_converts_and_writes_a_tied_weight_under_its_first_name(tmp_path):
    model = nn.ModuleDict({"z": nn.Linear(700, 700), "a": nn.Linear(700, 700)})
    model.a.weight = model.z.weight
    model.register_buffer("count", torch.tensor(2**40 + 1))
    model.register_buffer("mask", torch.tensor(-torch.inf))
    model.a.bias.data[3] = 1e5
    isograd.save(tmp_path / "saved", model)
    result = export(tmp_path / "saved", tmp_path / "file", "--dtype", "float16", "--tied-once")
    assert re.findall(r"'(\S+)' has values that are too large", result.stderr) == ["a.bias"]
    assert_same(load_file(tmp_path / "file"), copies_of(model.half(), "a.weight"))


def test_safetensors_load_model_takes_an_export_with_tied_weights_once(tmp_path):
    def make():
        model = nn.ModuleDict({"z": nn.Linear(3, 3), "a": nn.Linear(3, 3)})
        model.a.weight = model.z.weight
        model.register_buffer("scales", (2.0 ** torch.randint(9, [4])).to(torch.float8_e8m0fnu))
        return model

    saved, loaded = make(), make()
    isograd.save(tmp_path / "saved", saved)
    assert export(tmp_path / "saved", tmp_path / "file", "--tied-once").returncode == 0
    load_model(loaded, tmp_path / "file")
    assert loaded.a.weight.equal(saved.z.weight)
    assert loaded.scales.tolist() == saved.scales.tolist()


def test_export_writes_shards_and_replaces_only_its_own(tmp_path):
    saved, folder = tmp_path / "saved", tmp_path / "folder"
    isograd.save(saved, tied(0))
    assert export(saved, folder, "--max-shard-size", "41kB").returncode == 0
    index = json.loads((folder / INDEX).read_text())
    names = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    assert sorted(each.name for each in folder.iterdir()) == [*names, INDEX]
    assert index["metadata"] == {"total_size": 3 * 4 * (WIDTH + 1) * WIDTH}
    state = {name: load_file(folder / shard)[name] for name, shard in index["weight_map"].items()}
    assert_same(state, tied(0).state_dict())

    (folder / "notes.txt").touch()
    assert export(saved, folder, "--max-shard-size", "1GiB").returncode == 0
    assert sorted(each.name for each in folder.iterdir()) == ["model.safetensors", "notes.txt"]
    save_file({"a": torch.ones(1)}, folder / "model.safetensors")
    assert "nor an earlier export" in export(saved, folder, "--max-shard-size", "1kB").stderr
    assert sorted(each.name for each in folder.iterdir()) == ["model.safetensors", "notes.txt"]
    assert "like a file" in export(saved, tmp_path / "a.safetensors", "--max-shard-size=9").stderr
    for option in ("--max-shard-size=0", "--max-shard-size=-1", "--dtype=int8"):
        assert export(saved, tmp_path / "new", option).returncode == 2


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_a_run_resumes_without_its_frozen_weights(tmp_path):
    def make(level):
        torch.manual_seed(0)
        module = Stack()
        for layer in module.values():
            layer.weight.requires_grad_(False)
        optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.Adam, lr=0.1)
        return wrap(module, optimizer, level), optimizer

    def step(model, optimizer):
        optimizer.zero_grad()
        loss_of(model, dist.get_rank()).backward()
        optimizer.step()

    def run(rank):
        for level in (1, 2, 3):
            first, second = make(level), make(4 - level)
            step(*first)
            isograd.save(tmp_path, *first, exclude_frozen=True)
            assert size_of(tmp_path) < 4 * WIDTH**2
            isograd.load(tmp_path, *second)
            step(*first)
            step(*second)
            assert_same(second[0].state_dict(), first[0].state_dict())

        module = tied(0)
        module[0].weight.requires_grad_(False)
        pipeline = isograd.Pipeline(module, nn.functional.mse_loss, 3)
        isograd.save(tmp_path, pipeline, exclude_frozen=True)

    run_ranks(3, run)
    model = tied(1)
    isograd.load(tmp_path, model)
    kept = dict.fromkeys(["0.weight", "2.weight"], tied(1)[0].weight.data)
    assert_same(model.state_dict(), tied(0).state_dict() | kept)


def test_what_a_checkpoint_without_frozen_weights_cannot_do(tmp_path):
    def version():
        return json.loads((path / "manifest.json").read_text())["version"]

    path, model = tmp_path / "saved", nn.Linear(2, 2)
    isograd.save(path, model, exclude_frozen=True)
    assert version() == 1
    # A weight that is left out needs no memory to be saved, but loading cannot give it any.
    weight, model.weight = model.weight, nn.Parameter(torch.empty(2, 2, device="meta"), False)
    isograd.save(path, model, exclude_frozen=True)
    assert version() == 2
    with pytest.raises(isograd.UsageError, match="Give the model its frozen weights first"):
        isograd.load(path, model)

    with pytest.raises(isograd.UsageError, match=r"frozen weight of shape \[2,2\]"):
        isograd.load(path, nn.Linear(3, 2))
    result = export(path, tmp_path / "file")
    assert result.returncode == 1
    assert "lacks 'weight', because it was saved with exclude_frozen" in result.stderr

    model.weight = weight
    isograd.load(path, model)
    isograd.save(path, model)
    assert version() == 1
    assert export(path, tmp_path / "file").returncode == 0
