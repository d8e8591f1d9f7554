"""A real Jupyter kernel."""

from contextlib import contextmanager

from tests.places.bridge.helpers import LONG


class Notebook:
    def __init__(self, manager, client):
        self.interrupt = manager.interrupt_kernel
        self._client = client
        self.shown = []
        """Each thing that a cell has displayed, by its formats."""

    def start(self, code):
        self._cell = self._client.execute(code)

    def finish(self):
        """What the cell printed, followed by the name of its error if it had one."""
        output = ""
        while True:
            message = self._client.get_iopub_msg(timeout=4 * LONG)
            content = message["content"]
            if message["parent_header"].get("msg_id") != self._cell:
                continue
            if content.get("execution_state") == "idle":
                return output
            if "data" in content:
                self.shown.append(content["data"])
            output += content.get("text") or content.get("ename") or ""

    def run(self, code):
        self.start(code)
        return self.finish()


@contextmanager
def open_notebook():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(startup_timeout=4 * LONG)
    try:
        yield Notebook(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
