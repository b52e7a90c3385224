"""`python tests/slurm/sandbox.py COMMAND...` runs a command beside a real two-node Slurm on this machine.

It needs root, and Debian's munge, slurmctld, slurmd and slurm-client. `node1` and `node2` each claim 4 CPUs and
2 GPUs, and enforce nothing. They have their own host names but share the loopback network, so a wrong master
address still connects: tests must assert it. Jobs of the partition `urgent` pre-empt the others. Everything ends
with the command.
"""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MARKER = "ISOGRAD_SLURM_SANDBOX"
NODES = ("node1", "node2")
MUNGE_FILES = ("socket", "key-file", "pid-file", "seed-file")
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def slurm_conf(folder):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        controller, *ports = (server.getsockname()[1] for server in servers)
    settings = {
        "ClusterName": "isograd",
        "SlurmUser": "root",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": controller,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",  # listen on loopback only
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=10",  # a requeued job waits this long
        "StateSaveLocation": f"{folder}/state",
        "SlurmdSpoolDir": f"{folder}/spool-%n",
        "SlurmctldPidFile": f"{folder}/controller.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "GresTypes": "gpu",
        "SlurmdParameters": "config_overrides",  # believe the claims below
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0",
        "KillWait": 15,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "MinJobAge": 7200,
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for node, port in zip(NODES, ports, strict=True):
        lines.append(f"NodeName={node} NodeAddr=127.0.0.1 Port={port} CPUs=4 RealMemory=16000 Gres=gpu:2 Features=fast")
    lines.append("PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=30")
    lines.append("PartitionName=graceless Nodes=ALL PriorityTier=1 PreemptMode=CANCEL")
    lines.append("PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF")
    return "\n".join([*lines, ""])


def write_files(folder):
    (folder / "slurm.conf").write_text(slurm_conf(folder))
    (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(NODES)}\n{Path('/etc/hosts').read_text()}")
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "munge.key").chmod(0o600)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for number in range(2):
        (folder / f"gpu{number}").symlink_to("/dev/null")
    (folder / "bin").mkdir()
    for name in ("srun", "salloc"):
        # They listen on their host name's address, and the cluster calls back on loopback.
        real = shlex.quote(shutil.which(name, path=PATH))
        (wrapper := folder / "bin" / name).write_text(
            f'#!/bin/sh\nif [ -n "$SLURMD_NODENAME" ]; then exec {real} "$@"; fi\n'
            f"""exec unshare --uts sh -c 'hostname localhost; exec "$0" "$@"' {real} "$@"\n"""
        )
        wrapper.chmod(0o755)


@contextlib.contextmanager
def daemon(folder, host, *command):
    as_host = 'hostname "$0" && mount --bind hosts /etc/hosts && exec "$@"'
    with (folder / f"{command[0]}-{host}.log").open("w") as log:
        process = subprocess.Popen(
            ["unshare", "--uts", "--mount", "--propagation=slave", "sh", "-c", as_host, host, *command],
            cwd=folder,
            env={"PATH": PATH, "SLURM_CONF": f"{folder}/slurm.conf"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()


def await_true(condition, what, folder):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            logs = "\n".join(f"{log.name}:\n{log.read_text()[-2000:]}" for log in folder.glob("*.log"))
            sys.exit(f"{logs}\nGave up waiting for {what}.")
        time.sleep(0.2)


def main(command):
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if os.geteuid() != 0 or not all(shutil.which(program, path=PATH) for program in programs) or not command:
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with contextlib.ExitStack() as stack:
        # A short path, because it holds unix sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        write_files(folder)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        environment |= {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": f"{folder}/bin:{PATH}", MARKER: "1"}

        def ask(*words):
            return subprocess.run(words, env=environment, capture_output=True, text=True).stdout.split()

        files = [f"--{option}={folder}/munge.{option.removesuffix('-file')}" for option in MUNGE_FILES]
        stack.enter_context(daemon(folder, "localhost", "munged", "--foreground", "--force", *files))
        await_true((folder / "munge.socket").exists, "munged", folder)
        stack.enter_context(daemon(folder, "localhost", "slurmctld", "-D"))
        for node in NODES:
            stack.enter_context(daemon(folder, node, "slurmd", "-D", "-N", node))
        await_true(lambda: ask("sinfo", "--noheader", "--format=%D %t") == ["2", "idle"], "idle nodes", folder)
        try:
            return subprocess.run(command, env=environment).returncode
        finally:
            ask("scancel", "--user=root")
            await_true(lambda: not ask("squeue", "--noheader"), "the jobs to end", folder)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
