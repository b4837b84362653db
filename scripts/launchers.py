"""Trains under mpirun, under torchrun, over ssh, and across network namespaces with a link cut in mid-epoch.

It needs root, and Debian's openmpi-bin, openssh-server and iproute2. The sshd is its own, on loopback, and so are
the namespaces. Each run must end with the bytes of one process.
"""

import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benches"))

from clusters import AUTOENCODER, DEADLINE_SECONDS, EPOCHFLOW, check, check_same, run, running, steps, wait_until
from namespaces import ip, network

PROGRAM = [AUTOENCODER, *["--epochs", "1", "--batch-size", "100", "--micro-batches", "3", "--checkpoint-every", "5"]]
TIMEOUT = 5


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def mpirun(folder: Path) -> None:
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "3"]
    flags += ["--mca", "oob_tcp_if_include", "lo"]
    run(folder / "log", "mpirun", *flags, *PROGRAM, "--out", "mpirun")


def torchrun(folder: Path) -> None:
    flags = ["--no-python", "--nproc-per-node", 3, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    run(folder / "log", sys.executable, "-m", "torch.distributed.run", *flags, *PROGRAM, "--out", "torchrun")


def is_alive(pid: str) -> bool:
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def ssh(folder: Path) -> None:
    for key in ["host", "user"]:
        run(folder / "log", "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    port = free_port()
    settings = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {folder}/host", f"AuthorizedKeysFile {folder}/user.pub"]
    settings += ["StrictModes no", "PasswordAuthentication no", "PermitRootLogin prohibit-password", "PidFile none"]
    (folder / "sshd_config").write_text("\n".join(settings))
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "hosts").write_text("127.0.0.1 slots=3\n")
    Path("/run/sshd").mkdir(exist_ok=True)
    client = f"ssh -T -F none -p {port} -i user -o BatchMode=yes -o UserKnownHostsFile=known"
    launch = [EPOCHFLOW, "launch", "-h", "hosts", "--ssh", client, "--"]
    with running(folder / "sshd.log", "/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config"):
        wait_until(lambda: "listening" in (folder / "sshd.log").read_text(), "sshd listens")
        odd = "it's $(touch run) *"
        run(folder / "log", *launch, *PROGRAM, "--out", odd)
        (folder / odd).rename(folder / "ssh")

        # These are more logins than sshd takes at once, and only ssh knows the host's name.
        (folder / "config").write_text("Host alias\nHostName 127.0.0.1\n")
        (folder / "many").write_text("alias slots=24\n")
        many = [EPOCHFLOW, "launch", "-h", "many", "--ssh", client.replace("none", "config"), "--"]
        run(folder / "log", *many, AUTOENCODER, "--max-steps", 1, "--batch-size", 48)

        pids = folder / "pids"
        with running(folder / "log", *launch, "sh", "-c", "echo $$ >> pids; exec sleep 600") as launcher:
            wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 3, "all start")
            launcher.kill()
        wait_until(lambda: not any(map(is_alive, pids.read_text().split())), "the killed launcher's processes end")


def namespaces(folder: Path) -> None:
    flags = ["--out", "namespaces", "--resume", "--meet", "192.0.2.1:2101", "--timeout", TIMEOUT]
    logs = [folder / f"log{index}" for index in range(3)]
    token = secrets.token_hex(32)
    with network(3) as (switch, hosts), ExitStack() as stack:
        names = [name for name, _ in hosts]

        def start(count: int) -> list["subprocess.Popen[bytes]"]:
            commands = [
                ["ip", "netns", "exec", names[at], *PROGRAM, *flags, "-n", count, "-p", at] for at in range(count)
            ]
            return [stack.enter_context(running(logs[at], *commands[at], EPOCHFLOW_TOKEN=token)) for at in range(count)]

        processes = start(3)
        wait_until(lambda: steps(folder / "namespaces") >= 20, "it trains")
        ip("-n", switch, "link", "set", "port2", "nomaster")
        seconds = wait_until(lambda: all(process.poll() is not None for process in processes), "all end")
        check([process.returncode for process in processes] == [1] * 3, "all end with status 1")
        check(all('process 2 ("192.0.2.3:' in log.read_text() for log in logs[:2]), "the survivors name process 2")
        print(f"With --timeout {TIMEOUT}, all ended {seconds:.1f} s after the cut: {logs[1].read_text().strip()}")
        check(all(process.wait(DEADLINE_SECONDS) == 0 for process in start(2)), "the survivors finish")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(folder / "log", *PROGRAM, "--out", "whole")
        for launcher in [mpirun, torchrun, ssh, namespaces]:
            launcher(folder)
            check_same(folder / launcher.__name__, folder / "whole")
            check('"processes": 1,' not in (folder / launcher.__name__ / "run.json").read_text(), "it was a cluster")
            print(f"{launcher.__name__}: the same bytes as one process", flush=True)


if __name__ == "__main__":
    main()
