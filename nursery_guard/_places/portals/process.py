"""A process of its own, joined to home by a socket pair. Both ends are here.

The process leads a new session. So Ctrl-C at the terminal reaches only home, which stops the tree
in order, and one signal kills the process with all that it has started.
"""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from typing import NoReturn

import trio

from nursery_guard._places.portals.remote import Gone, RemotePlace, Transport
from nursery_guard._places.portals.worker import Worker
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.interrupts import protected

_LENGTH = struct.Struct("!Q")
_CHUNK = 1 << 16

# Home's import path comes first, since this very module may be found only through it.
# What the imports make lasts as long as the process, so the collector is kept away from it. To
# search it, while loading and again at the exit, would slow every spawn.
_BOOT = f"""
import gc, sys
sys.path[:] = sys.argv[4:]
gc.disable()
from {__name__} import serve
gc.freeze()
gc.enable()
serve()
"""


class InProcess(RemotePlace):
    name = "in_process"

    def transport(self) -> Transport:
        return _Process(self.max_silence)


def _framed(frame: bytes) -> bytes:
    return _LENGTH.pack(len(frame)) + frame


def _take_frames(buffer: bytearray) -> list[bytes]:
    """Remove the whole frames from the front of the buffer."""
    frames = []
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            break
        frames.append(bytes(buffer[_LENGTH.size : end]))
        del buffer[:end]
    return frames


# At home

_private_fds: set[int] = set()
"""The ends of links that are open here. In a fork they would hide a death from the other end."""
_forking = threading.RLock()


def _disown_links() -> None:
    """Keep each number taken, since the fork's copy of its owner may yet close it."""
    if _private_fds:
        with open(os.devnull, "rb") as nothing:
            for fd in _private_fds:
                os.dup2(nothing.fileno(), fd, inheritable=False)
        _private_fds.clear()
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_disown_links
)


def _keep_from_forks(owner: contextlib.ExitStack, *fds: int) -> None:
    """Call this after `owner` has been told to close them, so that they are forgotten first."""
    _private_fds.update(fds)
    owner.callback(_private_fds.difference_update, fds)


@protected
class _Process:
    def __init__(self, max_silence: float) -> None:
        self._max_silence = max_silence
        self._process: subprocess.Popen[bytes] | None = None
        self._home_ends = contextlib.ExitStack()
        self._buffer = bytearray()

    async def open(self) -> None:
        with contextlib.ExitStack() as far_ends:
            with _forking:
                home_socket, far_socket = socket.socketpair()
                far_ends.enter_context(far_socket)
                trio_socket = trio.socket.from_stdlib_socket(home_socket)
                self._stream = trio.SocketStream(self._home_ends.enter_context(trio_socket))
                far_lifeline, home_lifeline = os.pipe()
                far_ends.callback(os.close, far_lifeline)
                self._home_ends.callback(os.close, home_lifeline)
                _keep_from_forks(far_ends, far_socket.fileno(), far_lifeline)
                _keep_from_forks(self._home_ends, trio_socket.fileno(), home_lifeline)
            self._process = await run_blocking(self._start, far_socket.fileno(), far_lifeline)

    def _start(self, link: int, lifeline: int) -> subprocess.Popen[bytes]:
        arguments = map(str, (link, lifeline, self._max_silence, *sys.path))
        return subprocess.Popen(
            [sys.executable, "-c", _BOOT, *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=(link, lifeline),
            start_new_session=True,
        )

    async def send(self, frames: list[bytes]) -> None:
        try:
            await self._stream.send_all(b"".join(map(_framed, frames)))
        except trio.BrokenResourceError:
            raise Gone from None

    async def receive(self) -> list[bytes]:
        try:
            data = await self._stream.receive_some(_CHUNK)
        except trio.BrokenResourceError:
            data = b""
        if not data:
            raise Gone(await self._cause_of_death())
        self._buffer += data
        return _take_frames(self._buffer)

    async def _cause_of_death(self) -> str:
        status = await self._wait(1)
        if status is None:
            return "its process closed the link"
        if status < 0:
            return f"its process was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"its process exited with status {status}"

    async def _wait(self, seconds: float) -> int | None:
        assert self._process is not None
        with trio.move_on_after(seconds):
            await run_blocking(self._process.wait, abandon=True)
        return self._process.returncode

    async def kill(self) -> None:
        assert self._process is not None
        with contextlib.suppress(ProcessLookupError, PermissionError):  # none of it is left
            os.killpg(self._process.pid, signal.SIGKILL)

    async def close(self, patience: float) -> None:
        with self._home_ends:
            if self._process is not None:
                try:
                    status = await self._wait(patience)
                finally:
                    await self.kill()
                if status is None:
                    await run_blocking(self._process.wait)


# In the process


def serve() -> None:
    """The main function of the process."""
    link_fd, lifeline, max_silence = sys.argv[1:4]
    del sys.argv[1:]
    _die_with_home(int(lifeline))
    link = socket.socket(fileno=int(link_fd))
    link.setblocking(True)
    link.set_inheritable(False)
    os.register_at_fork(after_in_child=link.close)  # or a fork would hide this process's death
    writing = threading.Lock()

    def write(frame: bytes) -> None:
        try:
            with writing:
                link.sendall(_framed(frame))
        except OSError:
            _give_up()

    def read() -> None:
        buffer = bytearray()
        with contextlib.suppress(OSError):
            while data := link.recv(_CHUNK):
                buffer += data
                for frame in _take_frames(buffer):
                    worker.receive(frame)
        _give_up()

    worker = Worker(write, float(max_silence), _give_up)
    threading.Thread(target=read, name="nursery_guard link", daemon=True).start()
    worker.run()


def _die_with_home(lifeline: int) -> None:
    """Have Linux kill this process group when home's end of the pipe closes.

    The reading thread notices home's death too, but not while other code holds the GIL.
    """
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _give_up() -> NoReturn:
    with contextlib.suppress(ProcessLookupError):  # in a fork, which leads no group
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
