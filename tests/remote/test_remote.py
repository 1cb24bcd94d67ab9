"""The remote cache, on a real S3 server, a folder and a site."""

import contextlib
import functools
import gzip
import http.server
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading

import pytest

import opkiln
from opkiln._cache import digest
from opkiln._formats import Record
from opkiln._remote import bucket, entries
from opkiln._remote.address import RemoteError, parse_address
from opkiln._resolve import remote
from tests.installers import Environment
from tests.servers import READER, SECRET_KEY, Hosts, PlainS3, Relay, free_ports, s3_server
from tests.support import ANSWER, REPOSITORY, finish, output_of, program, wait_until

LOAD = "ext = opkiln.Extension('answer', 'answer.c', framework='ctypes'); print(ext.ops.answer(), ext.status().origin)"
IMPATIENT = (
    "from opkiln._remote import lease; lease.HEARTBEAT_SECONDS, lease.PATIENCE_SECONDS = 0.2, 4\n"
    # A job that a script put in the background ignores Ctrl-C.
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
)
TOML = "[extensions.answer]\nframework = 'ctypes'\nsources = ['answer.c']\n"
PUSH = {"OPKILN_REMOTE_PUSH": "1"}


@pytest.fixture(scope="module", autouse=True)
def starting_s3(tmp_path_factory):
    """The tests that need no server come first, while it starts."""
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def s3(starting_s3):
    return starting_s3.await_writes()


@pytest.fixture
def relay(project, s3):
    with Relay(s3.port) as relay:
        project.environment |= s3.variables(port=relay.port)
        project.answer()
        yield relay


@pytest.fixture
def folder(project):
    project.environment["OPKILN_REMOTE"] = str(project.folder / "remote")
    project.answer()
    return project.folder / "remote/v1"


@pytest.fixture
def node(project, monkeypatch, caplog):
    """Loads in this process as a node with an empty cache would. Gives the answer, its origin and any warnings."""
    count = iter(range(1000))

    def load(**variables):
        with monkeypatch.context() as patch:
            own = {"OPKILN_CACHE_DIR": project.folder / f"node{next(count)}"}
            for name, value in (project.environment | own | variables).items():
                patch.setenv(name, str(value))
            for state in (remote._failures, remote._warned, opkiln._base.log._warned):
                state.clear()
            caplog.clear()
            ext = project.extension("answer", "answer.c")
            return ext.ops.answer(), ext.status().origin, *caplog.messages

    caplog.set_level("WARNING", "opkiln")
    return load


def key_pair(project, name):
    private, public = project.folder / f"{name}.pem", project.folder / f"{name}.pub"
    subprocess.run([program("openssl"), "genpkey", "-algorithm", "ed25519", "-out", private], check=True)
    subprocess.run(["openssl", "pkey", "-pubout", "-in", private, "-out", public], check=True)
    return private, public


def rewrite(folder, change):
    """Changes the one entry, and gives it a right checksum, as someone who can write to the remote could."""
    (index,) = (folder / "indexes").iterdir()
    (line,) = entries.read_index(index.read_bytes())
    entry = json.loads(line.text)
    change(entry)
    text = json.dumps(entry)
    line = line._replace(text=text, checksum=digest.of_bytes(entries._message(index.name, text)))
    index.write_bytes(entries.write_index([line]))
    return entry


def flip_a_bit(path):
    data = bytearray(gzip.decompress(path.read_bytes()))
    data[len(data) // 2] ^= 1
    path.write_bytes(gzip.compress(data))


def rename_its_library(entry, name):
    entry["files"][name] = entry["files"].pop("answer.so")
    entry["record"]["file"] = name


TAMPERINGS = {
    "does not match its digest": lambda folder: flip_a_bit(*(folder / "packs").iterdir()),
    "checksum is wrong": lambda folder: flip_a_bit(*(folder / "indexes").iterdir()),
    "cut short": lambda folder: os.truncate(*(folder / "packs").iterdir(), 100),
    "not gzip": lambda folder: next((folder / "indexes").iterdir()).write_text("<html>Sign in</html>"),
    "it is gone": lambda folder: shutil.rmtree(folder / "packs"),
    "is no index": lambda folder: next((folder / "indexes").iterdir()).write_bytes(
        gzip.compress(b"a " * 2**26, 1)
    ),
    "larger than it may be": lambda folder: next((folder / "packs").iterdir()).write_bytes(bytes(2**20)),
    "outside its own folder": lambda folder: rewrite(
        folder, lambda entry: rename_its_library(entry, "../../../x.so")
    ),
    "a file that it lacks": lambda folder: rewrite(
        folder, lambda entry: entry["record"].update(file="/bin/true")
    ),
    "larger than 4 GiB": lambda folder: rewrite(
        folder, lambda entry: entry["files"].update(bomb=[2**40, ""])
    ),
    "malformed": lambda folder: rewrite(folder, lambda entry: entry.update(inputs=[])),
}


@pytest.mark.parametrize("problem", TAMPERINGS)
def test_a_tampered_entry_is_refused_and_a_pushing_node_repairs_it(project, folder, node, problem):
    node(**PUSH)
    TAMPERINGS[problem](folder)

    answer, origin, warning = node(**PUSH)

    assert (answer, origin) == (1, "build") and problem in warning
    assert node() == (1, "remote")
    assert not list(project.folder.glob("**/x.so"))


def test_a_pack_gives_no_more_than_its_entry_states(project, folder, node):
    node(**PUSH)
    (pack,) = (folder / "packs").iterdir()
    pack.write_bytes(gzip.compress(gzip.decompress(pack.read_bytes()) + bytes(2**23)))

    assert node() == (1, "remote")
    assert sum(path.stat().st_size for path in project.folder.glob("node1/**/*") if path.is_file()) < 2**18


def test_an_entry_for_another_machine_is_a_miss(folder, node):
    node(**PUSH)
    rewrite(folder, lambda entry: entry["record"].update(glibc="9.99"))

    assert node() == (1, "build")
    with pytest.raises(opkiln.UnavailableError, match=r"remote: needs glibc 9\.99"):
        node(OPKILN_JIT=0)


def test_with_trusted_keys_only_what_they_signed_for_this_request_is_used(project, folder, node):
    (private, public), (stranger, strangers_public) = key_pair(project, "ci"), key_pair(project, "stranger")
    trusting = {"OPKILN_TRUSTED_KEYS": public}

    def is_refused(**variables):
        answer, origin, warning = node(**(trusting | variables))
        return (answer, origin) == (1, "build") and warning

    node(**PUSH)
    assert "no trusted key has signed it" in is_refused()
    shutil.rmtree(folder)
    node(**PUSH, OPKILN_SIGNING_KEY=stranger)
    assert "has signed it" in is_refused()
    assert node(OPKILN_TRUSTED_KEYS=f"{public}:{strangers_public}") == (1, "remote")
    assert "needs a public Ed25519 key" in is_refused(OPKILN_TRUSTED_KEYS="")
    assert "needs a public Ed25519 key" in is_refused(OPKILN_TRUSTED_KEYS=private)
    shutil.rmtree(folder)
    assert "nothing is pushed" in is_refused(**PUSH) and not folder.exists()

    node(**PUSH, **trusting, OPKILN_SIGNING_KEY=private.read_text())
    assert node(OPKILN_TRUSTED_KEYS=public.read_text()) == (1, "remote")
    (index,) = (folder / "indexes").iterdir()
    signed = index.read_bytes()
    rewrite(folder, lambda entry: entry["inputs"]["project"]["files"].clear())
    assert "has signed it" in is_refused()

    # A signed entry, moved under the key of another request.
    shutil.rmtree(folder / "indexes")
    node(**PUSH, CFLAGS="-O1")
    (index,) = (folder / "indexes").iterdir()
    (line,) = entries.read_index(signed)
    index.write_bytes(
        entries.write_index(
            [line._replace(checksum=digest.of_bytes(entries._message(index.name, line.text)))]
        )
    )
    assert "has signed it" in is_refused(CFLAGS="-O1")


def test_a_signer_trusts_only_itself_and_a_bad_signing_key_stops_only_pushing(project, folder, node):
    private, public = key_pair(project, "ci")
    node(**PUSH)

    assert node(**PUSH, OPKILN_SIGNING_KEY="/no/such.pem") == (1, "remote")
    assert node(**PUSH, OPKILN_SIGNING_KEY=private)[:2] == (1, "build")
    assert node(OPKILN_TRUSTED_KEYS=public) == (1, "remote")
    assert project.command("cache", "pull", OPKILN_TRUSTED_KEYS=public).returncode == 0


def test_a_pull_leaves_what_was_built_here_to_be_pushed_again(project, folder):
    project.run(LOAD, **PUSH)
    assert project.command("cache", "pull").returncode == 0
    shutil.rmtree(folder)

    assert project.command("cache", "push").stdout.split()[:2] == ["answer", "pushed"]


def test_nodes_with_another_compiler_elect_a_builder_of_their_own(project, folder):
    started, release = hold_compiles(project)
    (builder,) = start_nodes(project, 1)
    started()
    others = start_nodes(project, 3, first=1, CC=project.wrapper("other", "env gcc"))
    wait_for_waiters(others)
    project.before_each_compile("sleep 1")
    release()

    assert [output_of(builder), *sorted(map(output_of, others))] == [
        "1 build",
        "1 build",
        "1 remote",
        "1 remote",
    ]


def test_the_ranks_of_a_node_wait_for_a_silent_remote_only_once(project, folder):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        code = "from opkiln._remote import bucket; bucket.DEADLINE_SECONDS = 1\n" + LOAD
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        ranks = [project.start(code, OPKILN_REMOTE=url, OPKILN_JIT=0) for _ in range(3)]
        errors = [finish(rank).stderr for rank in ranks]

    assert all("remote: the remote cache" in error and "did not answer" in error for error in errors)
    assert sum("opkiln: the remote cache" in error for error in errors) == 1


def test_a_folder_without_hard_links_is_filled_and_read(project, folder):
    project.write(
        "links.c",
        """
        #include <errno.h>
        int link(const char *from, const char *to) { errno = EPERM; return -1; }
        int linkat(int a, const char *from, int b, const char *to, int flags) { errno = EPERM; return -1; }
        """,
    )
    without = {"LD_PRELOAD": project.extension("links", "links.c").build()}

    done = finish(project.start(LOAD, **PUSH, **without))

    assert done.stdout.strip() == "1 build" and "remote cache" not in done.stderr
    assert project.run(LOAD, OPKILN_CACHE_DIR=project.folder / "other", **without) == "1 remote"
    assert not list((folder / "leases").iterdir())


@pytest.mark.parametrize("quirk", [{"conditional": 501}, {"conditional": 400}, {"missing": 403}], ids=str)
def test_a_server_with_a_quirk_is_filled_and_read(project, node, monkeypatch, quirk):
    monkeypatch.setitem(bucket._RETRIES, "max_retries", 0)
    with PlainS3(**quirk) as server:
        for origin, variables in (("build", PUSH), ("remote", {})):
            for value in (1, 2):
                project.answer(value)
                assert node(**server.variables, **variables) == (value, origin)

    assert not [path for path in server.objects if "/leases/" in path]


def test_a_refused_key_leaves_the_others_in_use_and_a_refusal_of_all_is_reported(project, node):
    project.answer()
    with PlainS3(missing=403) as server:
        project.environment |= server.variables
        project.run(LOAD, OPKILN_REMOTE=None)
        assert project.command("cache", "push").returncode == 0
        missing_first = f"opkiln.load('other', 'answer.c', framework='ctypes'); {LOAD}"
        assert project.run(missing_first, OPKILN_CACHE_DIR=project.folder / "other") == "1 remote"

        server.refuses_all = True
        for variables in ({}, PUSH):
            _, origin, warning = node(**variables)
            assert origin == "build" and "refused access" in warning and "the credentials" in warning


def test_a_process_that_can_start_no_thread_is_told_so(folder, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)

    with pytest.raises(RemoteError, match=r"none can be started\. Raise the limit"):
        bucket.Bucket(parse_address(str(folder)), may_be_exposed=False, writes=True)


def test_an_entry_stays_good_when_records_gain_a_field(folder, node, monkeypatch):
    node(**PUSH)
    monkeypatch.setitem(Record.__annotations__, "later", "str")
    assert node() == (1, "remote")

    rewrite(folder, lambda entry: entry["record"].pop("machine"))
    assert "unknown format" in node()[2]


def test_a_child_that_inherits_obstore_and_then_imports_opkiln_uses_the_remote(project, node):
    project.answer()
    code = f"""if True:
        import os, obstore.store
        store = obstore.store.from_url(os.environ["OPKILN_REMOTE"], client_options={{"allow_http": True}})
        store.put("note", b"1")
        if os.fork() == 0:
            import opkiln
            {LOAD}
            os._exit(0)
        os.wait()
    """
    with PlainS3() as server:
        node(**server.variables, **PUSH)

        assert output_of(project.spawn([sys.executable, "-uc", code], **server.variables)) == "1 remote"


def test_a_folder_that_anyone_may_write_needs_trusted_keys(project, folder, node):
    private, public = key_pair(project, "ci")
    node(**PUSH, OPKILN_SIGNING_KEY=private)
    (folder / "packs").chmod(0o777)

    assert "can be written by any user" in node()[2]
    assert node(OPKILN_TRUSTED_KEYS=public) == (1, "remote")


@contextlib.contextmanager
def site(project, top):
    certificate, key = project.folder / "site.crt", project.folder / "site.key"
    subprocess.run(
        [program("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=site", "-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"],
        check=True,
        capture_output=True,
    )  # fmt: skip

    class Guarded(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            is_ours = self.headers["Authorization"] == "Basic bWU6cEBzcw==" and self.path.endswith("?token=1")
            super().do_GET() if is_ours else self.send_error(401)

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Guarded, directory=top)
    ) as server:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"https://me:p%40ss@127.0.0.1:{server.server_port}/remote/?token=1", certificate
        server.shutdown()


def test_a_folder_can_be_served_as_a_read_only_site(project, folder, node):
    node(**PUSH)
    with site(project, project.folder) as (url, certificate):
        assert "certificate that this machine does not trust" in node(OPKILN_REMOTE=url)[2]
        project.environment |= {"OPKILN_REMOTE": url, "SSL_CERT_FILE": certificate}
        assert project.run(LOAD) == "1 remote"
        done = project.command("cache", "push")

    assert done.returncode == 1 and "is read-only" in done.stderr and "p%40ss" not in done.stderr


def test_build_fills_every_level_and_sibling_in_one_pool_and_pull_serves_an_offline_machine(project, folder):
    levels = ["x86-64", "x86-64-v4"] if os.uname().machine == "x86_64" else ["armv8-a", "armv9-a"]
    project.write("base.h", '#include "base_export.h"\nBASE_API int base(void);')
    project.write("base.c", "int base(void) { return 10; }")
    project.write("answer.c", '#include "base.h"\nint answer(void) { return base() + VALUE; }')
    project.write(
        "opkiln.toml",
        f"{TOML}depends = ['base']\ndefines.VALUE = 1\nspecializations.two.defines.VALUE = 2\n"
        f"[extensions.base]\nframework = 'ctypes'\nsources = ['base.c']\npublic_headers = ['base.h']\ncpu_variants = {levels}",
    )
    running, counts = project.folder / "running", project.folder / "counts"
    running.mkdir()
    project.before_each_compile(
        f"touch {running}/$$; sleep 0.4; ls {running} | wc -l >> {counts}; rm {running}/$$"
    )

    done = project.command("build", ".", "--json", OPKILN_JOBS=2, **PUSH)

    built = {(entry["name"], entry["cpu_level"]) for entry in json.loads(done.stdout)["extensions"]}
    assert built == {(name, level) for name in ("answer", "answer_two", "base") for level in levels}
    assert project.compiled().count("base.c") == 2
    assert max(map(int, counts.read_text().split())) == 2
    for index, target in enumerate((["."], [])):
        image = {"OPKILN_CACHE_DIR": project.folder / f"image{index}"}
        done = project.command("cache", "pull", *target, "--json", **image)
        pulled = [entry["name"] for entry in json.loads(done.stdout)["libraries"]]
        assert (done.returncode, {*pulled}, pulled.count("base")) == (0, {"answer", "answer_two", "base"}, 2)
        code = "print(opkiln.Extension.from_file('.', 'answer').specialize('two').ops.answer())"
        assert project.run(code, OPKILN_REMOTE=None, OPKILN_JIT=0, **image) == "12"
    assert (
        project.command("cache", "push", **image).stdout.strip()
        == "the cache has no library that was built here"
    )

    project.write("base.c", "int base(void) { return 20; }")
    for action, remedy in (("pull", "Push it from"), ("push", "Run `opkiln build` first")):
        done = project.command("cache", action, ".", "base")
        assert done.returncode == 1 and f"no library of base ({levels[0]}) fits. {remedy}" in done.stderr


def test_a_node_without_nvcc_gets_the_cuda_build_of_an_extension_for_which_it_is_optional(project, folder):
    program("nvcc")
    project.write("k.cu", 'extern "C" int with_cuda() { return 1; }')
    code = f"""
        ext = opkiln.Extension('k', ['answer.c', 'k.cu'], framework='ctypes', cuda='optional', cuda_archs='9.0', include_dirs=[{str(project.folder / "bin")!r}])
        print(ext.ops.with_cuda(), ext.status().origin)
    """
    assert project.run(code, **PUSH) == "1 build"

    without = "from opkiln._gpu.cuda import places; places.places = lambda *chosen: []\n"
    assert (
        project.run(without + code.replace("        ", ""), OPKILN_CACHE_DIR=project.folder / "bare")
        == "1 remote"
    )


def test_a_node_with_other_paths_and_no_compiler_gets_a_hit_in_two_requests(project, relay):
    assert project.run(LOAD) == "1 build"
    assert {request.split()[0] for request in relay.taken()} == {"GET"}
    pushed = project.command("cache", "push")
    assert pushed.stdout.split()[:2] == ["answer", "pushed"], pushed.stderr
    relay.taken()
    elsewhere = shutil.copytree(project.root, project.folder / "another checkout")
    search = os.pathsep.join([str(REPOSITORY / "src"), *filter(None, sys.path)])
    bare = {
        "PATH": "/nowhere",
        "CC": None,
        "CXX": None,
        "PYTHONPATH": search,
        "OPKILN_CACHE_DIR": elsewhere / ".c",
    }
    argv = [
        Environment(project, None).python,
        "-c",
        f"import opkiln, sys; {LOAD}; print('obstore' in sys.modules)",
    ]

    assert output_of(project.spawn(argv, cwd=elsewhere, **bare)).split() == ["1", "remote", "True"]
    assert relay.taken() == ["GET indexes", "GET packs"]
    assert output_of(project.spawn(argv, cwd=elsewhere, **bare)).split() == ["1", "cache", "False"]
    assert relay.taken() == []

    (elsewhere / "value.h").write_text("#define VALUE 2\n")
    done = finish(project.spawn(argv, cwd=elsewhere, **bare))
    assert f"remote: {elsewhere}/value.h changed" in done.stderr and "no C compiler" in done.stderr


def test_one_key_holds_a_library_for_each_state_of_the_headers(project, relay, node):
    for origin, variables in (("build", PUSH), ("remote", {})):
        for value in (1, 2):
            project.answer(value)
            assert node(**variables) == (value, origin)
    project.extension("answer", "answer.c").status()

    assert project.compiled() == ["answer.c"] * 2
    assert relay.taken()[-4:] == ["GET indexes", "GET packs"] * 2


def start_nodes(project, count, code=LOAD, first=0, **variables):
    caches = (project.folder / f"node{index}" for index in range(first, first + count))
    return [project.start(code, **(PUSH | {"OPKILN_CACHE_DIR": cache} | variables)) for cache in caches]


def hold_compiles(project, then=""):
    """The first compile starts, and waits until the function that this gives is called."""
    started, go = project.folder / "started", project.folder / "go"
    project.before_each_compile(
        f"if mkdir {started} 2>&-; then until [ -e {go} ]; do sleep 0.05; done; {then or ':'}; fi"
    )
    return lambda: wait_until(started.exists), go.touch


def wait_for_waiters(nodes):
    for node in nodes:
        assert any(
            "opkiln: waiting for" in line or "looking for another node" in line for line in node.stderr
        )


@pytest.mark.parametrize("kind", ["relay", "folder"])
def test_many_cold_nodes_compile_once(project, s3, request, kind):
    request.getfixturevalue(kind)
    project.before_each_compile("sleep 1")

    printed = sorted(map(output_of, start_nodes(project, 6)))

    assert printed == ["1 build"] + ["1 remote"] * 5
    assert project.compiled() == ["answer.c"]
    if kind == "relay":
        assert s3.store(project.environment["OPKILN_REMOTE"]).list("v1/leases").collect() == []


def test_a_node_that_only_reads_waits_for_the_builder_too(project, relay):
    started, release = hold_compiles(project)
    (builder,) = start_nodes(project, 1)
    started()
    (reader,) = start_nodes(project, 1, first=1, OPKILN_REMOTE_PUSH=None, OPKILN_JIT=0, **READER)
    wait_for_waiters([reader])
    release()

    assert [output_of(builder), output_of(reader)] == ["1 build", "1 remote"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_one_node_takes_over_from_a_killed_builder_and_readers_wait_for_it(project, relay, stop):
    started, _ = hold_compiles(project)
    (builder,) = start_nodes(project, 1, IMPATIENT + LOAD)
    started()
    others = start_nodes(project, 2, IMPATIENT + LOAD, first=1)
    others += start_nodes(project, 1, IMPATIENT + LOAD, first=3, OPKILN_REMOTE_PUSH=None, OPKILN_JIT=0)
    wait_for_waiters(others)
    project.before_each_compile("sleep 1.5")

    os.killpg(builder.pid, stop)

    assert sorted(map(output_of, others)) == ["1 build", "1 remote", "1 remote"]
    assert project.compiled() == ["answer.c"] * 2
    finish(builder)


def test_a_broken_builder_fails_alone(project, relay):
    started, release = hold_compiles(project, then="echo 'answer.c:1:1: error: broken node' >&2; exit 1")
    (builder,) = start_nodes(project, 1)
    started()
    others = [*start_nodes(project, 2, first=1), *start_nodes(project, 1, first=3, OPKILN_JIT=0)]
    wait_for_waiters(others)
    project.before_each_compile("sleep 1")
    release()

    assert "broken node" in finish(builder).stderr
    assert [output_of(other).split()[0] for other in others] == ["1"] * 3


def test_a_builder_that_lives_but_never_ends_is_not_waited_for_for_ever(project, relay):
    started, release = hold_compiles(project)
    (builder,) = start_nodes(project, 1)
    started()

    done = finish(*start_nodes(project, 1, f"{IMPATIENT}lease.LONGEST_WAIT_SECONDS = 1\n{LOAD}", first=1))

    assert done.stdout.strip() == "1 build" and "taking too long" in done.stderr
    release()
    assert output_of(builder) == "1 build"


@pytest.mark.parametrize("stop", [signal.SIGSTOP, signal.SIGKILL])
def test_a_server_that_stops_in_the_middle_of_a_download_costs_one_warning(
    project, s3, relay, node, monkeypatch, stop
):
    (project.root / "noise").write_bytes(os.urandom(2**20 * 3))
    project.write("answer.c", f'{ANSWER}__asm__(".section .rodata; .incbin \\"noise\\"; .text");\n')
    assert node(**PUSH) == (1, "build")
    monkeypatch.setattr(bucket, "DEADLINE_SECONDS", 1)
    ended, cut_at = threading.Event(), []

    def stop_halfway(request, sent):
        if "/packs/" in request and sent > 2**20:
            cut_at.append(sent)
            if stop == signal.SIGSTOP:
                os.kill(s3.process.pid, stop)
                ended.wait(60)
            relay.target_port = free_ports(1)[0]
            raise ConnectionResetError

    relay.before_answering = stop_halfway
    try:
        answer, origin, warning = node()
    finally:
        os.kill(s3.process.pid, signal.SIGCONT)
        ended.set()

    assert (answer, origin, len(cut_at)) == (1, "build", 1)
    assert project.environment["OPKILN_REMOTE"] in warning


def test_a_remote_that_is_down_silent_or_forbidden_costs_one_warning_and_shows_no_secret(project, s3, relay):
    code = f"""
        import logging; logging.basicConfig(level="DEBUG")
        from opkiln._remote import bucket; bucket.DEADLINE_SECONDS = 2
        {LOAD}
        from opkiln._resolve.build_once import fetch; from opkiln._target import Target; from opkiln._base.settings import read_settings
        print(fetch(Target(ext.specialize("b")._handle.request, read_settings())))
    """
    with socket.create_server(("127.0.0.1", 0)) as silent:
        closed = free_ports(1)[0]
        cases = [
            ("cannot be reached", {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed}"}),
            (
                "did not answer within 2 s",
                {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"},
            ),
            (
                "refused access",
                {"AWS_SECRET_ACCESS_KEY": "wrong-secret", "AWS_SESSION_TOKEN": "secret-token"},
            ),
            ("refused access", READER),
            ("has no such bucket", {"OPKILN_REMOTE": "s3://absent"}),
            (
                "cannot be reached",
                {"OPKILN_REMOTE": f"https://me:secret@127.0.0.1:{closed}/cache?sig=secret"},
            ),
            ("must be a folder, or a URL", {"OPKILN_REMOTE": "ftp://me:secret@127.0.0.1/cache"}),
            ("must be a folder, or a URL", {"OPKILN_REMOTE": "https//me:secret@127.0.0.1/cache"}),
            ("percent-encode", {"OPKILN_REMOTE": "https://me:secret/secret@127.0.0.1/cache"}),
            ("neither a key in PEM form nor a file", {"OPKILN_SIGNING_KEY": "c2VjcmV0secret"}),
        ]
        nodes = [
            start_nodes(project, 1, code, first=n, **variables)[0] for n, (_, variables) in enumerate(cases)
        ]
        results = list(map(finish, nodes))

    for (cause, _), done in zip(cases, results, strict=True):
        assert done.stdout.split() == ["1", "build", "None"], done.stderr
        (warning,) = (line for line in done.stderr.splitlines() if line.startswith("WARNING"))
        assert cause in warning
        assert "secret" not in done.stderr.replace(str(project.folder), "") and "AKID" not in done.stderr
    assert not [
        path
        for path in project.folder.glob("node*/**/*")
        if path.is_file() and SECRET_KEY.encode() in path.read_bytes()
    ]
    report = project.command("doctor", **cases[5][1], **cases[-1][1])
    assert report.returncode == 1 and "secret" not in report.stdout.replace(str(project.folder), "")


def test_a_forked_child_of_a_process_that_used_the_remote_can_use_it(project, relay):
    project.run(f"{LOAD}; ext.specialize('b').load()", **PUSH)
    code = f"""
        import os
        {LOAD}
        if os.fork() == 0:
            child = ext.specialize('b')
            print(child.ops.answer(), child.status().origin, flush=True)
            os._exit(0)
        os.wait()
    """

    assert (
        project.run(code, OPKILN_CACHE_DIR=project.folder / "new", PYTHONUNBUFFERED=1).split()
        == ["1", "remote"] * 2
    )


def test_torchrun_over_three_hosts_compiles_once(project, s3):
    project.answer(7)
    project.before_each_compile("sleep 1")
    project.write(
        "train.py",
        """
        import opkiln, torch, torch.distributed as distributed
        distributed.init_process_group("gloo")
        mine = torch.tensor([opkiln.load("answer", "answer.c", framework="ctypes").answer()])
        total = mine.clone()
        distributed.all_reduce(total)
        print(f"rank {distributed.get_rank()} {mine.item()} {total.item()}\\n", end="", flush=True)
        distributed.destroy_process_group()
        """,
    )
    with Hosts(3) as hosts, Relay(s3.port, hosts.gateway) as relay:
        variables = s3.variables(host=hosts.gateway, port=relay.port) | PUSH | {"GLOO_SOCKET_IFNAME": "eth0"}
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=3",
            f"--master-addr={hosts.addresses[0]}",
        ]
        launchers = [
            project.spawn(
                [
                    *hosts.on(host),
                    *launch,
                    f"--node-rank={host}",
                    f"--nproc-per-node={1 + (host == 0)}",
                    "train.py",
                ],
                OPKILN_CACHE_DIR=project.folder / f"host{host}",
                **variables,
            )
            for host in range(3)
        ]
        printed = "\n".join(map(output_of, launchers))

    assert sorted(re.findall(r"rank (\d+ \d+ \d+)", printed)) == [f"{rank} 7 28" for rank in range(4)]
    assert project.compiled() == ["answer.c"]
    assert relay.taken().count("GET packs") == 2
