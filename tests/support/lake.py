"""A small click log, written as the writers of a data lake lay it out, and an S3 server on loopback."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet

from support.data import classifier, prepared, training_rows
from support.processes import free_ports, program, running, wait_until_ready

FEATURES = {"row": {"kind": "number", "normalize": "none"}, "dt": "id", "hour": "id"}
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-7f3a9c"


def click_log(days=3, hours=(2, 10), rows=20):
    """In the order of its partitions. `row` numbers the rows."""
    size, random = days * len(hours) * rows, np.random.default_rng(0)
    item = random.integers(12, size=size)
    return pa.table(
        {
            "row": np.arange(size),
            "user": [f"u{n}" for n in random.integers(9, size=size)],
            "item": item,
            "price": random.integers(1, 900, size=size) / 4,
            "label": (random.random(size) < np.where(item < 6, 0.8, 0.2)).astype(int),
            "dt": [f"2026-03-{day + 1:02}" for day in range(days) for _ in range(len(hours) * rows)],
            "hour": np.tile(np.repeat(hours, rows), days),
        }
    )


def write_part(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path)
    return path


def write_partitioned(folder, table, columns=("dt", "hour")):
    pyarrow.parquet.write_to_dataset(
        table, folder, list(columns), basename_template="part-{i}.parquet", use_threads=False
    )
    (folder / "_SUCCESS").touch()
    return folder


def opened(folder, source, features=FEATURES, **data):
    return prepared(folder, train=source, model=classifier(features), **data)


def row_numbers(data):
    return [int(row) for row in training_rows(data).cells(data.layout, "row")[:, 0]]


def ids_of(data, name):
    """Each row's id, or None where it is missing."""
    known = [None, None, *data.features.vocabulary(data.layout.features[name].table).to_pylist()]
    return [known[row] for row in training_rows(data).cells(data.layout, name)[:, 0]]


class S3Server:
    """SeaweedFS with the bucket `logs`. `under` and `address` put it on a host made of namespaces."""

    def __init__(self, folder, under=(), address="127.0.0.1"):
        self._folder, self._under, self._stack = folder, list(under), ExitStack()
        ports = free_ports(8)
        folder.mkdir(parents=True, exist_ok=True)
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": address}
        for n, part in enumerate(("master", "volume", "filer", "s3")):
            flags |= {f"{part}.port": ports[2 * n], f"{part}.port.grpc": ports[2 * n + 1]}
        flags |= {"s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0}
        flags |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 256, "volume.max": 100}
        flags |= {"master.electionTimeout": "1s", "volume.minFreeSpace": "0", "volume.preStopSeconds": 0}
        self._command = [program("weed"), "server", *(f"-{key}={value}" for key, value in flags.items())]
        # With keys given and the metadata service off, no client looks for credentials anywhere else.
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{address}:{ports[6]}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def start(self):
        """Returns once the server takes an object."""
        log = self._stack.enter_context((self._folder / "log").open("a"))
        command = [*self._under, *self._command]
        self.process = self._stack.enter_context(running(command, stdout=log, cwd=self._folder))
        wait_until_ready(lambda: self._run("ready").returncode == 0, self._folder / "log", self.process)

    def stop(self):
        self._stack.close()

    def upload(self, folder, key):
        done = self._run(folder, key)
        assert done.returncode == 0, done.stderr

    def _run(self, *arguments):
        """In another process, which can be on the server's host."""
        command = [*self._under, sys.executable, "-c", _CLIENT, *map(str, arguments)]
        return subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True)

    def client(self):
        endpoint = self.environment["AWS_ENDPOINT_URL"]
        return pyarrow.fs.S3FileSystem(
            access_key=ACCESS_KEY, secret_key=SECRET_KEY, endpoint_override=endpoint, region="us-east-1"
        )


_CLIENT = """
import os, sys, pyarrow.fs
store = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
if sys.argv[1] == "ready":
    store.create_dir("logs")
    with store.open_output_stream("logs/ready") as file:
        file.write(bytes(100_000))
else:
    pyarrow.fs.copy_files(sys.argv[1], "logs/" + sys.argv[2], destination_filesystem=store)
"""


@contextmanager
def s3_server(folder, **options):
    server = S3Server(folder, **options)
    try:
        server.start()
        yield server
    finally:
        server.stop()
