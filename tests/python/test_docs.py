"""Runs the manual's Python, and checks its links and its reference. tests/docs has its C++."""

import contextlib
import datetime
import enum
import inspect
import itertools
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import lightning
import numpy
import peft
import pytest
import regression
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import Trainer, TrainingArguments

import isograd
from pretrained import save_tiny
from ranks import run_ranks

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
REFERENCE = PAGES[ROOT / "docs/reference.md"]
SNIPPETS = [
    pytest.param(page.stem, code, id=f"{page.stem}-{index}")
    for page, text in PAGES.items()
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL), 1)
]


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    @property
    def blocks(self):
        return [self[0], self[2]]


def context_of(page, code, rank):
    """What the snippet takes for granted."""
    if not re.search(r"isograd\.init\(|init_process_group|init_rpc|ElasticTrainer", code):
        isograd.init()
    torch.manual_seed(0)
    model = regression.Regression() if page == "recipes" else Model()
    optimizer = torch.optim.AdamW(model.parameters())
    batches = [(torch.randn(8, 4), torch.randn(8, 4)) for _ in range(2)]
    if re.search(r"(?<!tensor_)parallel[(,]|isograd\.load\(", code):
        parallel = isograd.DistributedDataParallel(model)
    if "load_file" in code and rank == 0:
        isograd.save("saved", model)
        subprocess.run(["isograd", "export", "saved", "model.safetensors"], check=True)
    if dist.is_initialized():
        dist.barrier()
    x, y = inputs, targets = batches[0]

    def batch(step, index):
        return batches[index % 2]

    loss = loss_fn = nn.functional.mse_loss
    make_model, device, path, step, steps = Model, "cpu", "checkpoint", 0, 2
    token_batches = [torch.randint(100, (2, 8)) for _ in range(2)]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    dataset = regression.Rows()
    loader = torch.utils.data.DataLoader(dataset)
    return globals() | locals()


@pytest.mark.parametrize(("page", "code"), SNIPPETS)
def test_a_snippet_runs(page, code, tmp_path):
    compiled = compile(code, page, "exec")
    if ".cuda()" in code and not torch.cuda.device_count():
        pytest.skip("It needs a GPU.")
    # transformers takes a folder of the model's name before it asks the hub.
    for name in re.findall(r'from_pretrained\("([^"]+/[^"]+)"', code):
        save_tiny("llama", tmp_path / name)

    def rank_main(rank):
        os.chdir(tmp_path)
        exec(compiled, context_of(page, code, rank))

    run_ranks(2, rank_main, backend=None)


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
            assert not anchor or anchor in anchors, (page.name, path, anchor)


def words_in(text):
    text = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))


def test_the_reference_has_every_name_and_argument_of_python():
    modules = [
        isograd,
        isograd.rpc,
        isograd.rpc.functions,
        isograd.dist_autograd,
        isograd.fairscale,
        isograd.huggingface,
        isograd.accelerate,
        isograd.lightning,
    ]
    names = {name for name in dir(isograd) if not name.startswith("_")}
    for module in modules:
        for name in module.__all__:
            names.add(name)
            thing = getattr(module, name)
            inherited = [nn.parallel.DistributedDataParallel, nn.SyncBatchNorm]
            if isinstance(thing, enum.EnumMeta):
                names |= set(thing.__members__)
                continue
            if inspect.isclass(thing):
                own = (each for each in vars(thing) if not each.startswith("_"))
                names |= {
                    each for each in own if not any(hasattr(b, each) for b in thing.__bases__)
                }
                if any(base in inherited for base in thing.__bases__):
                    continue
            if inspect.isfunction(getattr(thing, "__init__", None)) or inspect.isfunction(thing):
                names |= {p for p in inspect.signature(thing).parameters if not p.startswith("_")}
    # Those of newer releases' wrapper, and a decorator's argument.
    others = {"require_backward_grad_sync", "should_finalize_after_backward", "fn"}
    assert names - words_in(REFERENCE + PAGES[ROOT / "docs/migration.md"]) - others == set()


def test_the_reference_has_every_type_and_function_of_cpp():
    names = set()
    for header in ROOT.glob("include/isograd/*.h"):
        text = re.sub(
            r"namespace detail {.*?// namespace detail", "", header.read_text(), flags=re.S
        )
        names |= set(
            re.findall(r"^(?:class|struct|enum class) (?:\[.*\] )?(\w+)[^;\n]*{", text, re.M)
        )
        names |= set(re.findall(r"^(?!class|template|using| )[\w:<>, ]+ (\w+)\(", text, re.M))
    assert {"Group", "Verification", "save", "rpc_sync"} <= names
    assert names - words_in(REFERENCE) == set()


def test_only_a_variable_that_the_manual_lacks_draws_a_warning(capfd):
    settings = re.findall(r"\| `(ISOGRAD_\w+)` \|", PAGES[ROOT / "docs/launching.md"])
    development = re.findall(
        r"[`$](ISOGRAD_\w+)=|\$(ISOGRAD_\w+)", PAGES[ROOT / "docs/development.md"]
    )
    exported = re.findall(r"export (ISOGRAD_\w+)", (ROOT / ".ci/run").read_text())
    variables = dict.fromkeys([*settings, *map("".join, development), *exported], "")
    run_ranks(1, lambda _: None, environment=variables | {"ISOGRAD_SECRETT": "sesame"})
    said = capfd.readouterr().err
    assert re.findall(r"(\w+) is not a setting", said) == ["ISOGRAD_SECRETT"]
    assert "sesame" not in said


def test_every_setting_and_flag_is_listed():
    settings = set(re.findall(r'"(ISOGRAD_\w+)"', (ROOT / "src/base/settings.cpp").read_text()))
    assert settings == set(re.findall(r"\| `(ISOGRAD_\w+)` \|", PAGES[ROOT / "docs/launching.md"]))
    usage = subprocess.run(["isograd", "run", "--help"], capture_output=True, text=True, check=True)
    flags = set(re.findall(r"--\w+", usage.stdout))
    assert flags - set(re.findall(r"--\w+", REFERENCE)) == {"--help"}
