"""Open MPI and MPICH: their launchers, and <isograd/mpi.h> through tests/launchers."""

import re
import shlex
import shutil

import pytest

from doctor import DOCTOR, assert_healthy
from nodes import ADDRESSES, NAMES, cannot_run, output_of

FIRST, SECOND = NAMES
ONE_HOST = f"{FIRST}:4"
TWO_HOSTS = f"{FIRST}:3,{SECOND}:1"


class Mpi:
    """Starts four ranks from the first node."""

    def __init__(self, kind, nodes):
        self._nodes = nodes
        # Stands in for ssh.
        shell = nodes.folder / "remote"
        shell.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(nodes.prefix(1))} sh -c "$*"\n')
        shell.chmod(0o755)
        if kind == "open-mpi":
            self._program = "start_from_mpi"
            self.meeting = ["-x", f"MASTER_ADDR={FIRST}", "-x", "MASTER_PORT=29500"]
            self._mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            self._mpirun += ["--mca", "plm_rsh_agent", shell, "--mca", "btl", "self,tcp"]
            self._mpirun += ["--mca", "pml", "ob1", "--mca", "mpi_yield_when_idle", "1", "--host"]
        else:
            self._program = "start_from_mpich"
            self.meeting = ["-genv", "MASTER_ADDR", FIRST, "-genv", "MASTER_PORT", "29500"]
            self._mpirun = ["mpirun.mpich", "-launcher", "rsh", "-launcher-exec", shell]
            self._mpirun += ["-genv", "UCX_TLS", "self,tcp", "-hosts"]
            if not (shutil.which("mpirun.mpich") and shutil.which(self._program)):
                cannot_run("This needs Debian's mpich and libmpich-dev when CMake runs.")

    def start(self, hosts, command):
        return self._nodes.start(0, [*self._mpirun, hosts, "-n", "4", *command])

    def init(self, hosts, *modes):
        """For each mode, what each rank of MPI says."""
        output = output_of(self.start(hosts, [shutil.which(self._program), *modes]))
        said = dict(re.findall(r"^(\S+ \d): (.*)$", output, re.MULTILINE))
        return [[said[f"{mode} {rank}"] for rank in range(4)] for mode in modes]


@pytest.fixture(params=["open-mpi", "mpich"])
def mpi(request, nodes):
    return Mpi(request.param, nodes)


def test_mpirun_needs_no_address_on_one_host(mpi):
    assert_healthy(output_of(mpi.start(ONE_HOST, DOCTOR)), [FIRST] * 4)


def test_mpirun_needs_an_address_on_two_hosts(mpi):
    assert_healthy(output_of(mpi.start(TWO_HOSTS, mpi.meeting + DOCTOR)), [FIRST] * 3 + [SECOND])
    assert "MASTER_ADDR is not set" in output_of(mpi.start(TWO_HOSTS, DOCTOR), status=1)


def test_mpichs_pmi_port_needs_the_communicator(nodes):
    mpich = Mpi("mpich", nodes)
    mpich._mpirun.insert(1, "-pmi-port")
    world, braces = mpich.init(ONE_HOST, "world", "braces")
    assert all("sum 15" in line for line in world)
    assert all("or give init the communicator" in line for line in braces)


def test_communicators_of_one_host_listen_on_loopback(mpi):
    world, halves, alone, braces = mpi.init(ONE_HOST, "world", "halves", "self", "braces")
    # Rank r adds 2^r, so a sum tells who took part.
    assert world == braces == [f"{rank}/4 sum 15 by shm at 127.0.0.1" for rank in range(4)]
    places = ["1/2 sum 5", "1/2 sum 10", "0/2 sum 5", "0/2 sum 10"]
    assert halves == [f"{place} by shm at 127.0.0.1" for place in places]
    assert alone == [f"0/1 sum {1 << rank} by shm at" for rank in range(4)]


def test_communicators_of_two_hosts_need_no_address(mpi):
    world, halves, given = mpi.init(TWO_HOSTS, "world", "halves", f"tcp://{ADDRESSES[0]}:29500")
    for rank, address in enumerate([ADDRESSES[0]] * 3 + [ADDRESSES[1]]):
        for line in world[rank], given[rank]:
            assert re.fullmatch(rf"{rank}/4 sum 15 by \S*gloo\S* at {address}", line)
    assert halves[::2] == [f"{rank}/2 sum 5 by shm at 127.0.0.1" for rank in (1, 0)]
    # This half's rank 0 is on the second node.
    assert halves[1::2] == [f"{1 - n}/2 sum 10 by gloo at {ADDRESSES[n]}" for n in (0, 1)]


def test_one_ranks_error_reaches_all_and_init_can_be_tried_again(mpi):
    culprits = {
        "hasty": (0, "a timeout of 0 ms"),
        "ranked": (1, "The communicator gives the rank"),
        "tcp://127.0.0.1:0": (0, "The port of tcp://127.0.0.1:0"),
        "tcp://no/where:29500": (0, 'Could not find the host "no/where"'),
    }
    refusals = {"null": "MPI_COMM_NULL", "inter": "intercommunicator", "env://": "tcp://HOST:PORT"}
    modes = [*culprits, *refusals, "merged", "world"]
    said = dict(zip(modes, mpi.init(ONE_HOST, *modes), strict=True))
    for mode, (culprit, cause) in culprits.items():
        for rank, line in enumerate(said[mode]):
            relayed = f"PeerError: Rank {culprit} on {FIRST} could not start: "
            assert line.startswith("UsageError" if rank == culprit else relayed), line
            assert cause in line
    for mode, cause in refusals.items():
        assert all(line.startswith("UsageError") and cause in line for line in said[mode]), said
    assert all("sum 15" in line for line in said["merged"] + said["world"]), said
