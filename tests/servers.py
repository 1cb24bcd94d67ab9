"""Real servers for the cluster tests, on loopback or in network namespaces of their own."""

import contextlib
import http.server
import json
import os
import signal
import socket
import socketserver
import subprocess
import threading
import uuid

from tests.support import missing, program, wait_until

ACCESS_KEY, SECRET_KEY = "AKIDTESTWRITER", "writer-secret-0123456789"
READER = {"AWS_ACCESS_KEY_ID": "AKIDTESTREADER", "AWS_SECRET_ACCESS_KEY": "reader-secret-0123456789"}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def is_listening(host, port):
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


@contextlib.contextmanager
def running(argv, log, **options):
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, argv)), stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class S3:
    def __init__(self, process, port, log):
        self.process, self.port, self._log = process, port, log

    def await_writes(self):
        """A new server takes one write, which makes the bucket "cache", and holds the next for 15 s."""

        def takes_two():
            assert self.process.poll() is None, self._log.read_text()
            with contextlib.suppress(Exception):
                return [self.store().put(f"ready/{name}", bytes(5000)) for name in "ab"]

        wait_until(takes_two, 120)
        return self

    def variables(self, prefix=None, port=None, host="127.0.0.1"):
        """With an endpoint and keys, so that the client asks no metadata address."""
        return {
            "OPKILN_REMOTE": f"s3://cache/{prefix or uuid.uuid4().hex}",
            "AWS_ENDPOINT_URL": f"http://{host}:{port or self.port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
        }

    def store(self, url="s3://cache"):
        from obstore.store import S3Store

        return S3Store.from_url(
            url,
            endpoint=f"http://127.0.0.1:{self.port}",
            access_key_id=ACCESS_KEY,
            secret_access_key=SECRET_KEY,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )


@contextlib.contextmanager
def s3_server(folder):
    """SeaweedFS."""
    weed = program("weed")
    identities = [
        {"name": name, "credentials": [{"accessKey": access, "secretKey": secret}], "actions": actions}
        for name, access, secret, actions in (
            ("writer", ACCESS_KEY, SECRET_KEY, ["Admin", "Read", "Write", "List"]),
            ("reader", *READER.values(), ["Read", "List"]),
        )
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    argv = [weed, "server", "-s3", "-ip=127.0.0.1", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    argv += [f"-{name}={port}" for name, port in ports.items()]
    argv += [
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.peers=none",
        "-master.volumeSizeLimitMB=1000",
    ]
    argv += ["-volume.max=20", "-volume.minFreeSpace=1MiB"]
    argv += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
    with running(argv, folder / "log", cwd=folder) as process:
        yield S3(process, ports["s3.port"], folder / "log")


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port of this machine, and notes each request.

    `before_answering(request, bytes_so_far)` is called for each piece of an answer.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self, target_port, host="127.0.0.1"):
        super().__init__((host, 0), _Relaying)
        self.target_port, self.port, self.requests = target_port, self.server_address[1], []
        self.before_answering = lambda request, sent: None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def taken(self):
        """Such as "GET indexes", since this was last asked."""
        requests, self.requests = self.requests, []
        return [f"{method} {path.partition('?')[0].split('/')[-2]}" for method, path in requests]


class _Relaying(socketserver.BaseRequestHandler):
    def handle(self):
        self.current, self.sent = "", 0
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.target_port)) as target,
        ):
            threading.Thread(target=self.answer, args=(target,), daemon=True).start()
            while data := self.request.recv(2**16):
                if data.startswith((b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")):
                    method, path = data.decode(errors="replace").split()[:2]
                    self.server.requests.append((method, path))
                    self.current, self.sent = f"{method} {path}", 0
                target.sendall(data)

    def answer(self, target):
        with contextlib.suppress(OSError):
            while data := target.recv(2**16):
                self.server.before_answering(self.current, self.sent)
                self.sent += len(data)
                self.request.sendall(data)
        with contextlib.suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)


class PlainS3(http.server.ThreadingHTTPServer):
    """Keeps objects in memory. `missing` and `conditional` are its statuses for an absent key and a conditional put."""

    def __init__(self, missing=404, conditional=None):
        super().__init__(("127.0.0.1", 0), _Storing)
        self.objects, self.missing, self.conditional, self.refuses_all = {}, missing, conditional, False
        self.variables = S3(None, self.server_port, None).variables()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Storing(http.server.BaseHTTPRequestHandler):
    def answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hash(body)}"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        if self.server.refuses_all:
            self.answer(403)
        elif self.path in self.server.objects:
            self.answer(200, self.server.objects[self.path])
        else:
            self.answer(self.server.missing)

    def do_HEAD(self):
        self.do_GET()

    def do_PUT(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if server.refuses_all:
            self.answer(403)
        elif server.conditional and {"If-Match", "If-None-Match"} & {*map(str.title, self.headers)}:
            self.answer(server.conditional)
        elif "If-None-Match" in self.headers and self.path in server.objects:
            self.answer(412)
        else:
            server.objects[self.path] = body
            self.answer(200)

    def do_POST(self):
        """A client deletes by posting a list of keys."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        key = body.partition(b"<Key>")[2].partition(b"</Key>")[0]
        self.server.objects.pop(f"/cache/{key.decode()}", None)
        self.answer(200, b"<DeleteResult><Deleted><Key>%s</Key></Deleted></DeleteResult>" % key)

    def log_message(self, *message):
        pass


class Hosts:
    """Network namespaces that are joined by a bridge. This process is on it too, at `gateway`."""

    def __init__(self, count):
        number = os.getpid() % 250
        self._bridge, self._names = (
            f"okbr{os.getpid()}",
            [f"ok{os.getpid()}h{index}" for index in range(count)],
        )
        # A range that is set aside for tests of networks.
        self.gateway, *self.addresses = (f"198.18.{number}.{index + 1}" for index in range(count + 1))

    def __enter__(self):
        if subprocess.run(
            [program("ip"), "link", "add", self._bridge, "type", "bridge"], capture_output=True
        ).returncode:
            missing("the right to make network namespaces (root)")
        steps = [f"addr add {self.gateway}/24 dev {self._bridge}", f"link set {self._bridge} up"]
        for name, address in zip(self._names, self.addresses, strict=True):
            steps += [
                f"netns add {name}",
                f"link add {name} type veth peer name eth0 netns {name}",
                f"link set {name} master {self._bridge} up",
                f"-n {name} addr add {address}/24 dev eth0",
                f"-n {name} link set eth0 up",
                f"-n {name} link set lo up",
            ]
        try:
            for step in steps:
                subprocess.run(["ip", *step.split()], check=True)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for words in (*(["netns", "del", name] for name in self._names), ["link", "del", self._bridge]):
            subprocess.run(["ip", *words], capture_output=True)

    def on(self, index):
        """The start of a command that runs there."""
        return [program("ip"), "netns", "exec", self._names[index]]
