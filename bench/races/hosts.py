"""MPI between two network namespaces, on a 1 Gbit/s link: `python -m bench.races.hosts MPIEXEC`.

It needs root and iproute2. Each host has its own name and kernel cache. A run that has a rank killed must
resume to the unbroken run's weights, and then `bench.races.cluster`'s step is timed over the link. MPIEXEC is
MPICH's or Open MPI's. Results are added to those in `--out`.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from bench import sides
from bench.races import cluster

HOSTS = "10.231.0.1", "10.231.0.2"  # each is a namespace's name too
LINK = "nflink"
# It takes the place of ssh.
AGENT = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec "$host" unshare --uts sh -c "hostname host-${host##*.}; $*"
"""


@contextmanager
def two_hosts() -> Iterator[None]:
    def run(words: str) -> None:
        subprocess.run(words.split(), check=True)

    made = []
    try:
        for host in HOSTS:
            run(f"ip netns add {host}")
            made.append(host)
        run(f"ip link add {LINK} netns {HOSTS[0]} type veth peer name {LINK} netns {HOSTS[1]}")
        for host in HOSTS:
            run(f"ip -n {host} address add {host}/24 dev {LINK}")
            run(f"ip -n {host} link set lo up")
            run(f"ip -n {host} link set {LINK} up")
            run(f"tc -n {host} qdisc add dev {LINK} root tbf rate 1gbit burst 256kb latency 20ms")
        for host in HOSTS:  # UCX passes over a link that has yet to come up
            while b"state UP" not in subprocess.check_output(["ip", "-n", host, "link", "show", LINK]):
                time.sleep(0.1)
        yield
    finally:
        for host in made:
            run(f"ip netns delete {host}")


def launcher(mpiexec: Path, folder: Path) -> tuple[str, list[str]]:
    """The MPI's name, and the words that start a rank on each host, from the first."""
    (agent := folder / "agent").write_text(AGENT)
    agent.chmod(0o755)
    described = subprocess.run([mpiexec, "--version"], capture_output=True, text=True).stdout
    library = min((mpiexec.parents[1] / "lib").glob("libmpi.so.*"))
    if "HYDRA" in described:
        name, options = (
            "MPICH",
            f"-launcher ssh -launcher-exec {agent} -iface {LINK} -hosts {','.join(HOSTS)}",
        )
        options += " -genv FI_PROVIDER tcp -genv UCX_TLS tcp"
    else:
        name, options = (
            "Open MPI",
            f"--allow-run-as-root --bind-to none --host {','.join(HOSTS)} -x MPI4PY_LIBMPI",
        )
        options += f" --mca plm_rsh_agent {agent} --mca pml ob1 --mca btl tcp,self"
    # The cache is named after the host, whatever environment the launcher passes on.
    own_cache = folder / "own-cache"
    own_cache.write_text(f'#!/bin/sh\nNUMBA_CACHE_DIR={folder}/cache-$(hostname) exec "$@"\n')
    own_cache.chmod(0o755)
    start = ["ip", "netns", "exec", HOSTS[0], "env", f"MPI4PY_LIBMPI={library}", str(mpiexec)]
    return name, [*start, *options.split(), "-n", "2", str(own_cache)]


def resumes_exactly(launch: list[str], folder: Path) -> bool:
    (data := folder / "pairs.tsv").write_text(
        "".join(f"{i * 7919}\t{str(i * 7919)[::-1]}\n" for i in range(2000))
    )
    words = (
        f"-m numbaformer train translate {data} --steps 200 --save-every 20 --layers 1 --threads 1 --resume"
    )
    whole, broken = (
        [*launch, sys.executable, *words.split(), "--out", folder / n] for n in ("whole", "broken")
    )
    subprocess.run(whole, check=True, stdin=subprocess.DEVNULL, timeout=600)
    with subprocess.Popen(broken, stdin=subprocess.DEVNULL) as job:
        history = folder / "broken/history.jsonl"
        while job.poll() is None and not (history.exists() and history.read_text().count("\n") > 50):
            time.sleep(0.02)
        for pid in subprocess.check_output(["ip", "netns", "pids", HOSTS[1]]).split():
            with suppress(psutil.Error):
                if psutil.Process(int(pid)).cmdline()[0] == sys.executable:
                    os.kill(int(pid), signal.SIGKILL)
    if not job.returncode:
        raise SystemExit("the job ended well, so no rank was killed")
    subprocess.run(broken, check=True, stdin=subprocess.DEVNULL, timeout=600)
    return len({(folder / name / "model.safetensors").read_bytes() for name in ("whole", "broken")}) == 1


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("mpiexec", type=Path, nargs="+")
    parser.set_defaults(workload="mt-tiny", ranks=2, steps=5, rounds=3, threads=1)
    options = parser.parse_args()
    results: dict[str, Any] = sides.saved(options)
    with two_hosts(), TemporaryDirectory() as scratch:
        for mpiexec in options.mpiexec:
            name, options.launcher = launcher(mpiexec.absolute(), Path(scratch))
            (runs := Path(scratch, name.replace(" ", ""))).mkdir()
            if not resumes_exactly(options.launcher, runs):
                raise SystemExit(f"under {name}, the resumed run's weights differ from the unbroken run's")
            results[name] = found = cluster.measure(options)
            times = (
                f"{part} {sides.spread(found[part])} ms" for part in ("one", "several", "reducing", "waiting")
            )
            print(name, *times, sep="; ", flush=True)
            sides.save(options, results)


if __name__ == "__main__":
    main()
