"""The kernel keeps a job from other servers and processes, whatever client it uses."""

import os
import socketserver
import subprocess

import pytest

from nanhunt.errors import NanhuntError
from nanhunt.sandbox.addresses import Endpoint, Openings, parse_address
from tests.sandbox.systems import WITH_A_GATE, on
from tests.support import answer

# With `python -I`, nothing of nanhunt is inside the process.
SEND = """
import socket, sys
def reach(kind, address, how):
    family = socket.AF_UNIX if address[0] in "/@" else socket.AF_INET
    host, _, port = address.partition(":")
    address = (host, int(port)) if port else address.replace("@", "\\0")
    with socket.socket(family, kind) as own:
        try:
            if how == "connect":
                own.connect(address)
                own.send(b"row")
                kind == socket.SOCK_STREAM and own.recv(2)
            elif how == "sendto":
                own.sendto(b"row", address)
            else:
                own.sendmsg([b"row"], [], 0, address)
        except ConnectionRefusedError:
            pass
for address in sys.argv[1].split():
    reach(socket.SOCK_STREAM, address, "connect")
for address in sys.argv[2].split():
    for how in ("connect", "sendto", "sendmsg"):
        reach(socket.SOCK_DGRAM, address, how)
"""


@pytest.fixture
def servers(serve):
    streams = [serve(), serve(socketserver.UnixStreamServer)]
    streams.append(serve(socketserver.UnixStreamServer, name=f"\0store-{os.getpid()}"))
    return streams, [serve(socketserver.UDPServer), serve(socketserver.UnixDatagramServer)]


def addresses(servers):
    return " ".join(server.address for server in servers)


@on(WITH_A_GATE)
def test_no_kind_of_socket_leads_outside(account, servers):
    streams, datagrams = servers
    done = account.sandboxed("python", "-I", "-c", SEND, addresses(streams), addresses(datagrams))
    assert (done.status, [row for each in streams + datagrams for row in each.rows]) == (0, [])
    expected = {each.address: 1 for each in streams} | {each.address: 3 for each in datagrams}
    assert done.refused("connection") == expected


@on(["user", "no-ptrace"])
def test_allow_connect_opens_those_addresses_alone(account, servers, serve):
    opened, closed = servers[0], serve()
    names = addresses(opened).replace("127.0.0.1", "localhost").split()
    words = ["python", "-I", "-c", SEND, addresses([*opened, closed]), ""]
    done = account.sandboxed(*words, connect=names)
    assert [each.rows for each in (*opened, closed)] == [[b"row"]] * 3 + [[]]
    assert done.refused("connection") == {closed.address: 1}


AMONG_THEMSELVES = """
import multiprocessing, os, socket, sys
def talk(family, kind, address):
    server = socket.socket(family, kind)
    server.bind(address)
    is_stream = kind == socket.SOCK_STREAM
    is_stream and server.listen()
    if os.fork() == 0:
        client = socket.socket(family, kind)
        client.connect(server.getsockname())
        client.send(b"hello")
        os._exit(0)
    os.wait()
    server.settimeout(5)
    print((server.accept()[0] if is_stream else server).recv(5).decode())
talk(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))
talk(socket.AF_INET, socket.SOCK_STREAM, ("0.0.0.0", 0))
talk(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0))
talk(socket.AF_UNIX, socket.SOCK_STREAM, sys.argv[1])
talk(socket.AF_UNIX, socket.SOCK_STREAM, "\\0own-%d" % os.getpid())
with multiprocessing.Manager() as manager, multiprocessing.Pool(1) as pool:
    print(pool.apply(manager.list(["hello"]).pop))
socket.getaddrinfo("localhost", None)
"""


@on(WITH_A_GATE)
def test_the_jobs_own_processes_talk_to_each_other(account):
    # Its own name, since the same test may be running beside it on another system.
    path = f"/dev/shm/own-{os.urandom(8).hex()}"
    done = account.sandboxed("python", "-c", AMONG_THEMSELVES, path)
    assert (done.lines, done.held_back["refused"]) == (["hello"] * 6, [])
    assert not os.path.lexists(path)


TAKES_THE_NAME = """
import socket, sys
host, _, port = sys.argv[1].partition(":")
for family, address in [(socket.AF_INET, (host, int(port))), (socket.AF_UNIX, sys.argv[2])]:
    try:
        socket.socket(family).bind(address)
    except OSError:
        print(socket.socket(family).connect_ex(address) != 0)
"""


def test_a_bind_that_failed_does_not_make_an_address_the_jobs_own(account, servers):
    done = account.sandboxed("python", "-c", TAKES_THE_NAME, *addresses(servers[0][:2]).split())
    assert done.lines == ["True", "True"]


def test_a_script_learns_its_address_from_a_udp_socket_that_sends_nothing(account, serve):
    server = serve(socketserver.UDPServer)
    script = f"""
import socket
own = socket.socket(type=socket.SOCK_DGRAM)
own.connect({server.server_address})
print(own.getsockname()[0])
try:
    own.send(b"row")
except OSError:
    print("not sent")
"""
    assert account.sandboxed("python", "-c", script).lines == ["127.0.0.1", "not sent"]
    assert server.rows == []


SIGNALS = """
import os, signal, subprocess, sys
other = int(sys.argv[1])
os.kill(other, 0)
signal.pidfd_send_signal(os.pidfd_open(other), signal.SIGKILL)
os.killpg(other, signal.SIGKILL)
subprocess.run(["sh", "-c", "kill -9 %d" % other], check=True)
try:
    os.kill(other, 0)
except ProcessLookupError:
    print("it seems to have ended")
own = subprocess.Popen(["sleep", "100"], start_new_session=True)
own.send_signal(signal.SIGSTOP)
print(os.WIFSTOPPED(os.waitpid(own.pid, os.WUNTRACED)[1]))
own.send_signal(signal.SIGCONT)
os.killpg(own.pid, signal.SIGTERM)
print(own.wait())
"""


@on(WITH_A_GATE)
def test_a_signal_reaches_the_jobs_own_processes_only(account):
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as other:
        done = account.sandboxed("python", "-I", "-c", SIGNALS, other.pid)
        is_alive = other.poll() is None
        other.kill()
    assert is_alive and done.lines == ["it seems to have ended", "True", "-15"]
    names = f"process {other.pid} (sleep)", f"process group {other.pid} (sleep)"
    assert done.refused("signal") == {names[0]: 2, names[1]: 1}


LOGS_TO_A_DATABASE = """
import os, socket, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(30):
    optimizer.zero_grad()
    model(torch.randn(8, 4) * (1e30 if step == 20 else 1)).square().mean().backward()
    optimizer.step()
    if step == 5:
        socket.create_connection(sys.argv[1].split(":")).sendall(b"row")
"""


def test_a_script_that_dies_of_a_refusal_is_told_the_flag(account, serve):
    server = serve()
    (account.project / "train.py").write_text(LOGS_TO_A_DATABASE)
    process = account.nanhunt("hunt", "--json", "--", "python", "train.py", server.address)
    assert (process.returncode, server.rows) == (2, [])
    assert f"give --allow-connect {server.address}" in answer(process)["error"]


@pytest.mark.long
def test_a_replay_that_dies_of_a_refusal_works_with_that_flag(account, serve):
    server = serve()
    (account.project / "train.py").write_text(LOGS_TO_A_DATABASE)
    account.nanhunt("record", "--", "python", "train.py", server.address)
    replay = ["replay", "--json", "--from-batch", "0"]
    refused = answer(account.nanhunt(*replay))
    assert f"give --allow-connect {server.address}" in " ".join(refused["notes"])
    assert server.address in [each["target"] for each in refused["held_back"]["refused"]]
    assert server.rows == [b"row"]
    allowed = answer(account.nanhunt(*replay, "--allow-connect", server.address))
    assert (allowed["origin"]["batch"], allowed["held_back"]["refused"]) == (20, [])


@pytest.mark.parametrize(
    ("given", "parsed"),
    [("DB.example:5432", "db.example:5432"), ("[::1]:80", "::1:80"), ("@name", "@name")],
)
def test_addresses_are_parsed(given, parsed):
    assert parse_address(given) == parsed


@pytest.mark.parametrize("given", ["db", "db:", ":80", "db:70000", "/no/socket", "http://db:80"])
def test_what_is_no_address_is_refused_with_an_example(given):
    with pytest.raises(NanhuntError, match="localhost:5432"):
        parse_address(given)


def test_an_opening_is_for_one_port_however_its_host_is_spelled():
    openings = Openings(["127.0.0.1:5432"], {})
    spellings = ["127.0.0.1", "::ffff:127.0.0.1", "0.0.0.0"]
    assert all(openings.include(Endpoint.of(host, 5432)) for host in spellings)
    assert not openings.include(Endpoint.of("127.0.0.1", 5433))
    assert not openings.include(Endpoint.of("127.0.0.2", 5432))
