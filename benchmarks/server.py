"""`cuvee serve` under a steady load on loopback, while its model is replaced: `python -m benchmarks.server MODEL`.

Requests follow a Poisson process, independently of earlier responses. Latency is measured from each request's scheduled
time, so a stall counts against every request that it delays.
"""

import argparse
import asyncio
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import cuvee
from cuvee.data.dataset import USER

CONNECTION_COUNT = 32
REQUEST_HEADERS = "POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: "


async def generate_load(
    port: int, users: list, rate: float, seconds: float, on_halfway
) -> list[tuple[float, float, str | None]]:
    """Return each request's scheduled time, latency and `Cuvee-Model` response header, which is None on failure."""
    random, idle_connections, results = np.random.default_rng(0), asyncio.Queue(), []
    for _ in range(CONNECTION_COUNT):
        idle_connections.put_nowait(await asyncio.open_connection("127.0.0.1", port))
        await asyncio.sleep(0.01)

    async def send_request(scheduled_time: float, user: object) -> None:
        reader, writer = await idle_connections.get()
        body, model = json.dumps({"users": [user], "k": 10}), None
        try:
            writer.write(f"{REQUEST_HEADERS}{len(body)}\r\n\r\n{body}".encode())
            headers = (await reader.readuntil(b"\r\n\r\n")).decode()
            rows = await reader.readexactly(int(re.search(r"content-length: (\d+)", headers)[1]))
            if headers.startswith("HTTP/1.1 200") and rows.count(b'"rank"') == 10:
                model = re.search(r"cuvee-model: (\S+)", headers)[1]
        except OSError, EOFError:
            pass
        results.append((scheduled_time, time.perf_counter() - start - scheduled_time, model))
        idle_connections.put_nowait((reader, writer))

    start = time.perf_counter()
    asyncio.get_running_loop().call_later(seconds / 2, on_halfway)
    async with asyncio.timeout(seconds + 10), asyncio.TaskGroup() as task_group:
        for scheduled_time in np.sort(random.uniform(0, seconds, round(rate * seconds))).tolist():
            await asyncio.sleep(start + scheduled_time - time.perf_counter())
            task_group.create_task(send_request(scheduled_time, users[random.integers(len(users))]))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rate", type=float, default=500, help="requests a second")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--workers", default="2")
    options = parser.parse_args()
    model = cuvee.load(options.model)
    users = model.schema.get_vocabulary(USER).decode(np.arange(1, model.data.sizes[USER], dtype=np.int32)).to_list()
    model.recommend(users[:1])  # compiles the kernels
    gc.disable()  # the generator's own pauses would count against the server
    with tempfile.TemporaryDirectory() as directory:
        served, replacement = (
            Path(shutil.copy(options.model, Path(directory, name))) for name in ("served", "successor")
        )
        command = [sys.executable, "-m", "cuvee", "serve", served, "--port", "0", "--workers", options.workers]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                port = int(re.search(r":(\d+),", server.stderr.readline())[1])
                asyncio.run(generate_load(port, users, 50, 4, lambda: None))  # until the workers have started
                os.sync()  # or the copies made so far would be written out during the run
                results = asyncio.run(
                    generate_load(port, users, options.rate, options.seconds, lambda: replacement.replace(served))
                )
            finally:
                server.terminate()
    schedule, latencies, models = zip(*results, strict=True)
    schedule, latencies, counts = np.array(schedule), np.array(latencies), Counter(models)
    throughput = len(schedule) / (schedule + latencies).max()
    print(f"{len(schedule):,} requests, {throughput:.0f} a second, {counts.pop(None, 0)} failed")
    print(f"responses from the first model and its replacement: {list(counts.values())}")
    for name, times in (("all", latencies), ("before the swap", latencies[schedule < options.seconds / 2])):
        p50, p99, maximum = 1000 * np.quantile(times, [0.5, 0.99, 1])
        print(f"{name}: p50 {p50:.1f} ms, p99 {p99:.1f} ms, longest {maximum:.1f} ms")


if __name__ == "__main__":
    main()
