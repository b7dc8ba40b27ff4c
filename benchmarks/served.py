"""This checkout's Steerline as `steerline serve`, with what its process and its metrics say of a run."""

import subprocess
import sys
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import steerline as sl
from ours import Ours

_GPU_KV_CACHE_BYTES = 8 * 2**30  # the peers need the card too
_RESET_PEAK = "5"  # what Linux takes in /proc/PID/clear_refs to forget the peak resident size


def read_addresses(server):
    """Reads a server's output until it is serving, and returns the last word of each line by its first.

    That gives gRPC's address under "Serving", unless the server has ended.
    """
    addresses = {}
    while "Serving" not in addresses:
        words = server.stdout.readline().split()
        if not words:
            break
        addresses[words[0]] = words[-1]
    return addresses


def peak_kibibytes(pid):
    """Returns the largest resident size that a process has had, or None if it has ended."""
    for line in Path("/proc", str(pid), "status").read_text().splitlines():
        if line.startswith("VmHWM:"):
            _label, size, _unit = line.split()
            return int(size)
    return None


class OursWithServer(Ours):
    def __init__(self, model, dtype, device):
        flags = ["--dtype", dtype, "--device", device, "--port", "0", "--metrics-port", "0"]
        if device != "cpu":
            flags += ["--kv-cache-bytes", str(_GPU_KV_CACHE_BYTES)]
        command = [sys.executable, "-c", "from steerline_cli.main import main; main()", "serve", model, *flags]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        addresses = read_addresses(self._process)
        if "Serving" not in addresses:
            raise SystemExit(f"The server did not start; try `steerline serve {model} {' '.join(flags)}`")
        self._metrics_url = addresses["Metrics"]
        self.use(sl.connect(addresses["Serving"]))

    def close(self):
        super().close()
        self._process.terminate()
        self._process.communicate()

    @contextmanager
    def stages(self, seconds):
        """Fills the dict `seconds` with the processor time that each stage takes during the block."""
        before = self._processor_seconds()
        yield
        seconds.update(self._processor_seconds() - before)
        whole_server = seconds.pop("server", 0)
        named_stages = sum(spent for stage, spent in seconds.items() if stage != "client")
        seconds["server's other threads and stages"] = whole_server - named_stages

    def peak_gigabytes(self):
        """Returns the server's largest resident size since this was last called."""
        peak = peak_kibibytes(self._process.pid)
        Path("/proc", str(self._process.pid), "clear_refs").write_text(_RESET_PEAK)
        return peak * 1024 / 1e9

    def _processor_seconds(self):
        """Returns the totals so far of the client, of the whole server, and of each of its stages."""
        seconds = Counter(client=time.process_time())
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(self._metrics_url) as page:
            metrics = page.read().decode()
        for family in text_string_to_metric_families(metrics):
            for sample in family.samples:
                if sample.name == "steerline_stage_seconds_total":
                    seconds[sample.labels["stage"]] = sample.value
                elif sample.name == "process_cpu_seconds_total":
                    seconds["server"] = sample.value
        return seconds
