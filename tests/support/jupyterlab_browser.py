"""A real JupyterLab on the loopback interface, in a headless Chromium that reaches nothing else."""

import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import nbformat
from live_kernel import TIMEOUT, environment
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

HOST = "127.0.0.1"
BROWSER, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
SETTINGS = {
    "apputils-extension/notification": '{"fetchNews": "false"}',
    "notebook-extension/tracker": '{"windowingMode": "none"}',
}


@contextmanager
def opened(folder):
    with ExitStack() as stack:
        port, token = free_port(), secrets.token_hex()
        server = stack.enter_context(serve(folder, port, token))
        stack.callback(server.terminate)
        browser = stack.enter_context(browse())
        deadline = time.monotonic() + TIMEOUT
        while not is_listening(port):
            assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.1)
        browser.get(f"http://{HOST}:{port}/lab?token={token}")
        yield Lab(browser, folder)


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def serve(folder, port, token):
    for plugin, settings in SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(settings)
    options = [
        *("--no-browser", "--allow-root", "--expose-app-in-browser", "--log-level=ERROR"),
        *(f"--ip={HOST}", f"--port={port}", "--port-retries=0"),
        f"--IdentityProvider.token={token}",
        f"--LabApp.user_settings_dir={folder / 'settings'}",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    return subprocess.Popen(command, cwd=folder, env=environment(folder))


def browse():
    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    for flag in [
        *("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1000,2400"),
        *("--no-proxy-server", f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}"),
    ]:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


class Lab:
    def __init__(self, browser, folder):
        self.browser, self.folder = browser, folder
        browser.set_script_timeout(TIMEOUT)
        self.wait(lambda: browser.execute_script("return !!window.jupyterapp"))
        self.script("await jupyterapp.restored; jupyterapp.shell.collapseLeft()")
        self.wait_for_splash()

    def wait(self, condition):
        return WebDriverWait(self.browser, TIMEOUT, 0.05).until(lambda _: condition())

    def script(self, body, *arguments):
        return self.browser.execute_script(f"return (async () => {{ {body} }})()", *arguments)

    def wait_for_splash(self):
        self.wait(lambda: not self.browser.find_elements(By.ID, "jupyterlab-splash"))

    def open(self, name, cells):
        """Saves a notebook, which nobody has signed as trusted, and opens it."""
        kernelspec = {"name": "python3", "display_name": "Python 3"}
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec})
        nbformat.write(notebook, self.folder / name)
        self.script(
            "const [path] = arguments;"
            "const panel = await jupyterapp.commands.execute('docmanager:open', {path});"
            "jupyterapp.shell.activateById(panel.id);"
            "await panel.context.ready; await panel.sessionContext.ready;"
            "await panel.sessionContext.session.kernel.info",
            name,
        )

    def cells(self):
        return self.script("return jupyterapp.shell.currentWidget.content.widgets.map(c => c.node)")

    def run(self, source):
        """Puts ``source`` in the current cell and presses Shift+Enter. Returns the output area."""
        cell = self.cells()[-1]
        cell.find_element(By.CLASS_NAME, "cm-content").click()
        self.browser.execute_cdp_cmd("Input.insertText", {"text": source})
        ActionChains(self.browser).key_down(Keys.SHIFT).send_keys(Keys.ENTER).key_up(
            Keys.SHIFT
        ).perform()
        prompt = cell.find_element(By.CLASS_NAME, "jp-InputPrompt")
        self.wait(lambda: prompt.get_attribute("textContent").strip("[]: ").isdigit())
        return cell.find_element(By.CLASS_NAME, "jp-OutputArea")

    def set_theme(self, shade):
        name = f"JupyterLab {shade.title()}"
        self.script(
            "await jupyterapp.commands.execute('apputils:change-theme', {theme: arguments[0]})",
            name,
        )
        self.wait(lambda: self.script("return document.body.dataset.jpThemeName") == name)
        self.wait_for_splash()
