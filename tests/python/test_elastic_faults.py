"""ElasticTrainer as ranks are lost. tests/elastic has the soak, with random faults."""

import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

import isograd
from elastic import Job, Model, Program, alone, bits, die, rows, run, wait_until
from isograd.huggingface import save_pretrained

STEPS = 5


def dies_in(program, place):
    """Arranges this process's death in step 2, and returns the arguments of `train`."""

    def loss_of(step, index):
        loss, count = program.loss_of(step, index)
        if step == 2 and place == "forward":
            die()
        if step == 2 and place == "backward":
            loss.register_hook(lambda gradient: die())
        return loss, count

    def after_step():
        if program.trainer.steps == 2 and place == "between steps":
            die()

    if place == "update":
        step = program.optimizer.step
        program.optimizer.step = lambda: die() if program.trainer.steps == 2 else step()
    return STEPS, loss_of, after_step


@pytest.mark.parametrize(
    ("level", "victim", "place"),
    [
        (0, 0, "forward"),
        (1, 2, "backward"),
        (2, 0, "update"),
        (2, 1, "between steps"),
        (3, 0, "backward"),
        (3, 1, "update"),
    ],
)
def test_the_survivors_finish_the_step_with_the_same_bits(tmp_path, capfd, level, victim, place):
    options = {"optimizer": torch.optim.RMSprop} if place == "update" else {}

    def train(rank):
        program = Program(level, **options)
        program.train(*dies_in(program, place) if rank == victim else [STEPS])
        total = torch.ones(())
        dist.all_reduce(total)
        assert (dist.get_rank(), total) == (program.trainer.rank, 3)
        return program.result()

    expected = alone(tmp_path, STEPS, **options)
    assert run(tmp_path, 4, train) == [None if rank == victim else expected for rank in range(4)]
    # torch 2.16 warns that its flight recorder has seen the rank change.
    (line,) = (x for x in capfd.readouterr().err.splitlines() if "FlightRecorder" not in x)
    pattern = rf"isograd: rank {victim} \(process \d+ on \S+\) died. 3 ranks go on at step [23], "
    assert re.fullmatch(pattern + r"after \d+\.\d+ s of recovery.", line)


def test_protection_is_restored_after_each_loss(tmp_path):
    def train(rank):
        program = Program(3)
        program.train(STEPS, after_step=lambda: program.trainer.steps == rank + 1 < 4 and die())
        return program.result()

    assert run(tmp_path, 4, train) == [None, None, None, alone(tmp_path, STEPS)]


def lose_two_neighbours(tmp_path, level, with_manager):
    def train(rank):
        manager = isograd.CheckpointManager(tmp_path / "steps") if with_manager else None
        program = Program(level, checkpoints=manager)

        def after_step():
            if manager and program.trainer.steps == 2:
                manager.save(2, program.trainer)
                manager.wait()
            if program.trainer.steps == 3 and rank < 2:
                die()

        return program.train(STEPS, after_step=after_step).result()

    return run(tmp_path, 4, train)[2:]


@pytest.mark.parametrize("level", [2, 3])
def test_a_job_that_loses_both_copies_goes_back_to_its_checkpoint(tmp_path, capfd, level):
    assert lose_two_neighbours(tmp_path, level, True) == [alone(tmp_path, STEPS)] * 2
    assert "has gone back to the checkpoint of step 2" in capfd.readouterr().err

    def resume(rank):
        program = Program(level, checkpoints=isograd.CheckpointManager(tmp_path / "steps"))
        return program.trainer.steps, program.train(STEPS).result()

    assert run(tmp_path, 1, resume) == [(2, alone(tmp_path, STEPS))]


def test_the_step_after_a_checkpoint_begins_again_as_it_did_the_first_time(tmp_path):
    """The program saves before its scheduler's step, sets a rate by hand, and unfreezes late."""

    def train(rank, size):
        manager = isograd.CheckpointManager(tmp_path / f"steps-{size}")
        program = Program(2, checkpoints=manager)
        trainer = program.trainer
        while trainer.steps < STEPS:
            program.optimizer.param_groups[0]["weight_decay"] = trainer.steps / 10
            if trainer.steps == 3:
                program.model.head.requires_grad_(False)
            if trainer.steps == 4 and size == 4 and rank < 2:
                die()
            trainer.step(program.loss_of, max_norm=0.1 * (1 + trainer.steps))
            if trainer.steps == 2:
                manager.save(2, trainer)
                manager.wait()
            program.scheduler.step()
        return program.result()

    (expected,) = run(tmp_path, 1, lambda rank: train(rank, 1))
    assert run(tmp_path, 4, lambda rank: train(rank, 4))[2:] == [expected] * 2


def test_a_checkpoint_that_it_could_not_go_back_to_is_refused(tmp_path):
    def save_and_resume(rank):
        manager = isograd.CheckpointManager(tmp_path / "steps")
        program = Program(3, checkpoints=manager)
        program.model.head.requires_grad_(False)
        with pytest.raises(isograd.UsageError, match="Leave exclude_frozen out"):
            manager.save(0, program.trainer, exclude_frozen=True)
        manager.save(0, program.model)
        Program(checkpoints=manager)

    (outcome,) = run(tmp_path, 1, save_and_resume)
    assert "the trainer to save, and not its model" in outcome.message


def test_a_background_save_that_loses_a_rank_is_repeated(tmp_path):
    def train(rank):
        manager = isograd.CheckpointManager(tmp_path / "steps")
        program = Program(3, optimizer=torch.optim.RMSprop).train(2)
        # So large that the save is still running when this returns.
        manager.save(2, program.trainer, extra=torch.zeros(2**24))
        if rank == 0:
            die()
        manager.wait()
        return program.trainer.size

    def resume(rank):
        manager = isograd.CheckpointManager(tmp_path / "steps")
        program = Program(optimizer=torch.optim.RMSprop, checkpoints=manager)
        return program.trainer.steps, program.train(STEPS).result()

    assert run(tmp_path, 3, train) == [None, 2, 2]
    assert run(tmp_path, 1, resume) == [(2, alone(tmp_path, STEPS, optimizer=torch.optim.RMSprop))]


def test_without_a_checkpoint_it_says_what_was_lost(tmp_path):
    for outcome in lose_two_neighbours(tmp_path, 2, False):
        assert outcome.kind == "PeerError"
        assert re.search(r"state of \S+ at step 3: rank 0 .* died, rank 1 .* died", outcome.message)
        assert "Give the ElasticTrainer a CheckpointManager" in outcome.message


def test_below_the_least_number_of_ranks_it_fails(tmp_path):
    def train(rank):
        program = Program()
        program.train(*dies_in(program, "forward") if rank == 1 else [STEPS])

    outcomes = run(tmp_path, 3, train, ISOGRAD_MIN_RANKS="3")
    for outcome in outcomes[::2]:
        assert re.search("Only [12] of the 3 ranks .* rank 1 .* died", outcome.message)


def strike_once(condition, fault):
    def strike():
        while not condition():
            time.sleep(0.0002)
        os.kill(os.getpid(), fault)

    threading.Thread(target=strike, daemon=True).start()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_save_is_repeated_if_the_rank_that_holds_its_folder_is_lost(tmp_path, fault):
    path, hidden = tmp_path / "saved", tmp_path / ".saved.isograd-partial"

    def train(rank):
        program = Program(2).train(2)
        if rank == 0:
            strike_once(lambda: any(hidden.glob("parts-*")), fault)
        # So large that the save is still running when the thread looks.
        isograd.save(path, program.trainer, extra=torch.zeros(2**24))
        return program.train(STEPS).result()

    def resume(rank):
        program = Program()
        isograd.load(path, program.trainer)
        return program.train(STEPS).result()

    expected = alone(tmp_path, STEPS)
    with Job(tmp_path, ISOGRAD_PEER_TIMEOUT="2") as job:
        first, *others = job.found(3, train)
        assert job.outcomes(others) == [expected] * 2
        if fault == signal.SIGSTOP:
            os.kill(first, signal.SIGCONT)
            woken = job.outcome(first)
            assert "The job has dropped this process" in woken.message, woken
    assert run(tmp_path, 1, resume) == [expected]


@pytest.mark.parametrize(
    ("level", "fault"), [(0, signal.SIGKILL), (3, signal.SIGKILL), (3, signal.SIGSTOP)]
)
def test_save_pretrained_is_repeated_if_its_first_rank_is_lost(tmp_path, level, fault):
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model, folder = transformers.LlamaForCausalLM(config), tmp_path / "tuned"

    def loss_of(step, index):
        tokens = torch.arange(index, 12 + index).unsqueeze(0)
        return model(input_ids=tokens, labels=tokens).loss

    def train(rank):
        optimizer = torch.optim.AdamW(model.parameters())
        trainer = isograd.ElasticTrainer(model, optimizer, 3, sharding=level)
        trainer.step(loss_of)
        if rank == 0:
            strike_once((tmp_path / ".tuned.isograd-staging/work").exists, fault)
        save_pretrained(trainer, folder)
        return trainer.size, bits(model.state_dict())

    with Job(tmp_path, ISOGRAD_PEER_TIMEOUT="2") as job:
        first, *others = job.found(3, train)
        outcomes = job.outcomes(others)
        if fault == signal.SIGSTOP:
            os.kill(first, signal.SIGCONT)
            assert "The job has dropped this process" in job.outcome(first).message
    saved = transformers.LlamaForCausalLM.from_pretrained(folder).state_dict()
    assert outcomes == [(2, bits(saved))] * 2
    assert bits(saved) != bits(model.state_dict())


def test_going_back_fails_if_a_weight_that_was_left_out_has_been_trained_since(tmp_path):
    def train(rank, thaws):
        manager = isograd.CheckpointManager(tmp_path / f"steps-{thaws}")
        program = Program(2, checkpoints=manager)
        program.model.head.requires_grad_(False)
        manager.save(2, program.train(2).trainer, exclude_frozen=True)
        manager.wait()
        program.model.head.requires_grad_(thaws)
        program.train(3)
        if rank < 2:
            die()
        return program.train(STEPS).trainer.steps

    assert run(tmp_path, 4, lambda rank: train(rank, False))[2:] == [STEPS] * 2
    for outcome in run(tmp_path, 4, lambda rank: train(rank, True))[2:]:
        assert "lacks head.weight, which has been trained since" in outcome.message


@pytest.mark.parametrize("is_late", [False, True])
def test_a_change_of_state_that_going_back_would_lose_draws_a_warning(tmp_path, capfd, is_late):
    def train(rank):
        model, manager = Model(), isograd.CheckpointManager(tmp_path / "steps")
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        options = {"state": {"average": average}, "checkpoints": manager}
        trainer = isograd.ElasticTrainer(model, optimizer, 2, **options)
        for number in range(3):
            trainer.step(lambda step, index: model(rows(step, index)).square().mean())
            if not is_late:
                average.update_parameters(model)
            manager.save(number, trainer)
            if is_late:
                average.update_parameters(model)
        return True

    assert run(tmp_path, 2, train) == [True] * 2
    assert capfd.readouterr().err.count("The tensors of 'average'") == is_late


def test_ctrl_c_in_loss_of_is_not_lost_in_a_recovery(tmp_path):
    def train(rank):
        program = Program()

        def loss_of(step, index):
            if rank == 1:
                wait_until((tmp_path / "computing").exists)
                die()
            if program.trainer.size == 2:
                (tmp_path / "computing").touch()
                time.sleep(0.3)
                raise KeyboardInterrupt
            return program.loss_of(step, index)

        with pytest.raises(KeyboardInterrupt):
            program.train(1, loss_of)
        return program.trainer.steps

    assert run(tmp_path, 2, train) == [0, None]


def test_a_rank_is_lost_although_its_data_workers_live_on(tmp_path, capfd):
    def train(rank):
        program = Program(3)
        # The workers are forks, made after the trainer has opened its connections.
        loader = DataLoader(
            [rows(0, 0)], None, num_workers=1, persistent_workers=True, generator=torch.Generator()
        )

        def loss_of(step, index):
            assert len(list(loader)) == 1
            if (step, rank) == (2, 1):
                die()
            return program.loss_of(step, index)

        return program.train(STEPS, loss_of).result()

    expected = alone(tmp_path, STEPS)
    assert run(tmp_path, 3, train) == [expected, None, expected]
    assert re.search(r"rank 1 .* died", capfd.readouterr().err)
