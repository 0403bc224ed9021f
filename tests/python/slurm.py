"""A Slurm cluster on two `Nodes`, with all its files in their folder."""

import getpass
import shutil
import time

from nodes import ADDRESSES, NAMES, Nodes, cannot_run

_PROGRAMS = ("mungekey", "munged", "slurmctld", "slurmd", "sinfo", "srun", "sbatch", "salloc")

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={names[0]}({addresses[0]})
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
NodeName={names[0]} NodeAddr={addresses[0]} CPUs=8
NodeName={names[1]} NodeAddr={addresses[1]} CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(nodes: Nodes) -> dict[str, str]:
    """Returns the variables with which Slurm's commands find the cluster."""
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        cannot_run(f"This needs Slurm and MUNGE, but there is no {missing[0]}.")
    folder = nodes.folder
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    (folder / "slurm.conf").write_text(
        _CONFIGURATION.format(
            names=NAMES, addresses=ADDRESSES, user=getpass.getuser(), folder=folder
        )
    )
    # No plugin above uses cgroups. Only version 1 then starts without looking for them.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    nodes.run(0, ["mungekey", "--keyfile", folder / "munge.key"])
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
    nodes.run(0, ["munged", "--force", f"--socket={folder}/munge", *files])
    nodes.run(0, ["slurmctld"], **variables)
    for node, name in enumerate(NAMES):
        (folder / f"spool-{name}").mkdir()
        nodes.run(node, ["slurmd"], **variables)

    end = time.monotonic() + 60
    while nodes.run(0, ["sinfo", "--noheader", "--format=%D %t"], **variables) != "2 idle\n":
        assert time.monotonic() < end, [log.read_text() for log in folder.glob("*.log")]
        time.sleep(0.1)
    return variables
