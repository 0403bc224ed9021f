"""Runs a command as four ranks in two network namespaces that are joined to nothing else."""

import os
import subprocess
import sys

_RANKS = 4


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def main(command: list[str]) -> int:
    names = [f"isograd-{os.getpid()}-{host}" for host in (1, 2)]
    job = {"WORLD_SIZE": str(_RANKS), "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
    made: list[str] = []
    ranks: list[subprocess.Popen[bytes]] = []
    try:
        for name in names:
            _ip(f"netns add {name}")
            made.append(name)
        _ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for host, name in enumerate(names, 1):
            _ip(f"-n {name} address add 10.0.0.{host}/24 dev wire")
            _ip(f"-n {name} link set wire up")
            _ip(f"-n {name} link set lo up")
        for rank in range(_RANKS):
            variables = {**os.environ, **job, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "wire"}
            host = rank * 2 // _RANKS
            # Hosts share no cores.
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[host::2]))
            inside = ["ip", "netns", "exec", names[host], "taskset", "-c", cores]
            ranks.append(subprocess.Popen([*inside, *command], env=variables))
        return max(abs(process.wait()) for process in ranks)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Two hosts need iproute2 and the right to use it: {error}", file=sys.stderr)
        return 1
    finally:
        for process in ranks:
            process.kill()
        for name in made:
            _ip(f"netns delete {name}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
