"""A real Valkey or Redis server on loopback, which can be killed and started again."""

import shutil
import socket
import subprocess
import time

PASSWORD = "s3cret/pass@word"
QUOTED_PASSWORD = "s3cret%2Fpass%40word"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)


def server_program():
    return shutil.which("valkey-server") or shutil.which("redis-server")


class Server:
    def __init__(self, folder, *options):
        self.options = list(map(str, options))
        self.folder, self.port = folder, free_port()
        self.url = f"valkey://:{QUOTED_PASSWORD}@127.0.0.1:{self.port}/1"
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def start(self, *, keep_data=True):
        assert server_program(), "put valkey-server or redis-server on the PATH"
        if not keep_data:
            shutil.rmtree(self.folder)
        self.folder.mkdir(exist_ok=True)
        command = [server_program(), "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--appendonly", "yes", "--save", "", "--requirepass", PASSWORD]
        command += self.options
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_until(self._listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self):
        import coredis

        return coredis.Redis("127.0.0.1", self.port, db=1, password=PASSWORD, decode_responses=True)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
