"""One bash that runs block after block, as a reader's terminal does."""

import contextlib
import os
import shlex
import signal
import subprocess

import psutil


class Shell:
    def __init__(self, cwd, scratch, env):
        self._script = scratch / "block.sh"
        self._output = scratch / "block.out"
        self._bash = subprocess.Popen(
            ["bash", "-euo", "pipefail"],
            cwd=cwd,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        # Should the test be killed, bash reads the end of its input and takes its group with it.
        self._send("trap 'kill -KILL 0' EXIT")

    def run(self, commands):
        """What they printed. They must all succeed."""
        self._script.write_text(commands)
        script, output = (shlex.quote(str(path)) for path in (self._script, self._output))
        self._send(f"source {script} < /dev/null > {output} 2>&1; echo done")
        has_succeeded = self._bash.stdout.readline() == "done\n"
        printed = self._output.read_text()
        assert has_succeeded, f"this block failed:\n{commands}\n{printed}"
        return printed

    def processes(self):
        """Those that the commands started and that still run, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                is_ours = os.getsid(process.pid) == self._bash.pid != process.pid
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def listening_addresses(self):
        addresses = set()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets = process.net_connections("inet")
                addresses.update(each.laddr for each in sockets if not each.raddr)
        return addresses

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)
        self._bash.communicate()

    def _send(self, line):
        print(line, file=self._bash.stdin, flush=True)
