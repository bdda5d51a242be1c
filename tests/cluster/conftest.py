"""A real SLURM of two nodes, on this machine's loopback."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.helpers import wait_for

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
MessageTimeout=60
KillWait=120
MinJobAge=3600
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 RealMemory=8000
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 RealMemory=8000
PartitionName=main Nodes=n[1-2] Default=YES
PartitionName=urgent Nodes=n[1-2] PriorityTier=9
"""


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Slurm:
    def call(self, *words, **options):
        return subprocess.run([*map(str, words)], capture_output=True, text=True, check=True, **options).stdout.strip()

    def show(self, job, field):
        return self.call("squeue", "-h", "--states=all", "-j", job, "-O", f"{field}:200")

    def hurry(self):
        """A requeued job would wait for two minutes."""
        for job in self.call("squeue", "-h", "--states=pending", "-O", "JobID,RestartCnt,Reason").splitlines():
            if job.split()[1] != "0" and job.split()[2] == "BeginTime":
                time.sleep(1)  # a node refuses a job in the second in which its last start was revoked
                subprocess.run(["scontrol", "update", f"JobId={job.split()[0]}", "StartTime=now"], capture_output=True)

    def wait_for(self, condition):
        wait_for(lambda: condition() or self.hurry(), pause=0.2)

    def end_of(self, job):
        self.wait_for(lambda: job not in self.call("squeue", "-h", "-o", "%i").split())
        return self.show(job, "State")


@pytest.fixture(scope="module")
def slurm():
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(name)]:
        pytest.skip(f"SLURM is absent: there is no {missing[0]}. On Debian: apt-get install slurm-wlm munge")
    if os.geteuid():
        pytest.skip("SLURM's node daemons need root")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for it holds sockets
        config = CONFIG.format(folder=folder, ports=free_ports(3), user=getpass.getuser())
        (folder / "slurm.conf").write_text(config)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        for name, value in {"SLURM_CONF": folder / "slurm.conf", "MASTER_ADDR": "127.0.0.1"}.items():
            patch.setenv(name, str(value))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")

        def start(*command):
            daemon = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(daemon.wait)
            stack.callback(daemon.send_signal, signal.SIGTERM)

        cluster = Slurm()
        cluster.call("mungekey", "-c", "-k", folder / "munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
        start("munged", "-F", "-f", *(f"--{option}={folder}/munge.{end}" for option, end in files.items()))
        wait_for((folder / "munge.sock").exists)
        start("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            (folder / node).mkdir()
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: cluster.call("sinfo", "-h", "-p", "main", "-o", "%D %t") == "2 idle", pause=0.2)
        yield cluster
        if left := cluster.call("squeue", "-h", "-o", "%A").split():
            subprocess.run(["scancel", *left])
            cluster.wait_for(lambda: not cluster.call("squeue", "-h"))
