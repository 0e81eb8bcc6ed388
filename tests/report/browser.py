"""Headless Chromium, driven through its debugging pipe. It can look up no host."""

import base64
import itertools
import json
import os
import shutil
import signal

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"),
    "--remote-debugging-pipe",
]
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class Browser:
    def __init__(self, program, profile):
        (its_input, commands), (replies, its_output) = os.pipe(), os.pipe()
        # Chromium reads descriptor 3 and writes 4. Going by two high ones keeps either from replacing the other.
        moves = [(its_input, 203), (its_output, 204), (203, 3), (204, 4)]
        actions = [(os.POSIX_SPAWN_DUP2, *move) for move in moves]
        actions += [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]
        command = [program, *FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        self.process = os.posix_spawn(program, command, os.environ, file_actions=actions, setpgroup=0)
        os.close(its_input)
        os.close(its_output)
        self.commands, self.replies = commands, replies
        self.events, self.unread, self.session, self.numbers = [], b"", {}, itertools.count(1)
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")

    def read(self):
        while b"\0" not in self.unread:
            chunk = os.read(self.replies, 1 << 20)
            assert chunk, "Chromium has gone"
            self.unread += chunk
        text, _, self.unread = self.unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def send(self, method, **params):
        number = next(self.numbers)
        message = {"id": number, "method": method, "params": params, **self.session}
        os.write(self.commands, json.dumps(message).encode() + b"\0")
        while (reply := self.read()).get("id") != number:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, scheme="light", width=1280, height=900, fragment=""):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.load("Page.navigate", url="about:blank")  # Or an address that differs only after "#" would not load.
        self.load("Page.navigate", url=path.as_uri() + (f"#{fragment}" if fragment else ""))

    def load(self, method, **params):
        self.events.clear()
        self.send(method, **params)
        while not self.seen("Page.loadEventFired"):
            self.read()

    def value(self, expression):
        result = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)")

    def click(self, selector, text=""):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        self.value(f"{found}.find(e => e.textContent.includes({json.dumps(text)})).click()")
        self.settle()

    def settle(self):
        """Wait until the page has answered an event and drawn itself."""
        self.value("new Promise(done => setTimeout(() => requestAnimationFrame(() => setTimeout(done))))")

    def press(self, *keys):
        for key in keys:
            typed = {"text": "\r" if key == "Enter" else key} if key == "Enter" or len(key) == 1 else {}
            code = KEY_CODES.get(key, 0)
            self.send("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, **typed)
            self.send("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)
            self.settle()

    def back(self):
        self.value("new Promise(done => { addEventListener('hashchange', done); history.back(); }).then(() => {})")
        self.settle()

    def shown(self, selector):
        """The texts of the elements that are on the page, and not hidden or folded away."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def of(self, selector, expression):
        """A JavaScript expression's value for the first element, `e`, that the selector finds."""
        return self.value(f"(e => {expression})(document.querySelector({json.dumps(selector)}))")

    def type(self, selector, text):
        self.value(f"document.querySelector({json.dumps(selector)}).select()")
        self.value(f"document.querySelector({json.dumps(selector)}).focus()")
        self.send("Input.insertText", text=text)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.send("Page.captureScreenshot")["data"]))

    def close(self):
        os.killpg(self.process, signal.SIGKILL)
        os.waitpid(self.process, 0)
        os.close(self.commands)
        os.close(self.replies)
