"""A real ipykernel in a process of its own, spoken to as a notebook does."""

import os
import sys
import textwrap
from contextlib import contextmanager

from jupyter_client.manager import run_kernel

TIMEOUT = 60


def environment(folder):
    """Keeps a kernel or server away from the user's own Jupyter and IPython settings."""
    private = ["IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"]
    return {
        **os.environ,
        **{name: str(folder / name.lower()) for name in private},
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    }


@contextmanager
def started(folder):
    with run_kernel(env=environment(folder), cwd=folder, startup_timeout=TIMEOUT) as client:
        yield Kernel(client)


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, source, raises=None):
        """Runs a cell, and returns its displays, each a dict by MIME type."""
        messages = []
        reply = self.client.execute_interactive(
            textwrap.dedent(source).strip(),
            output_hook=messages.append,
            stop_on_error=False,
            timeout=TIMEOUT,
        )["content"]
        # IPython 7's %%time shows an error without raising it.
        errors = [message["content"] for message in messages if message["msg_type"] == "error"]
        error = errors[0] if errors else reply
        assert error.get("ename") == raises, "\n".join(error.get("traceback", []))
        return [message["content"]["data"] for message in messages if "data" in message["content"]]

    def text(self, source, raises=None):
        return "\n".join(display["text/plain"] for display in self.run(source, raises))

    def evaluate(self, expression):
        """The ``repr`` of an expression, which leaves no trace in the kernel."""
        reply = self.client.execute_interactive(
            "", silent=True, user_expressions={"value": expression}, timeout=TIMEOUT
        )
        return reply["content"]["user_expressions"]["value"]["data"]["text/plain"]

    def complete(self, source):
        return self.client.complete(source, reply=True, timeout=TIMEOUT)["content"]["matches"]
