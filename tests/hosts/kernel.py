"""A kernel with no front end, and what a front end would hold after its messages."""

import base64
import time

from tests.browser.jupyter import PATIENCE_SECONDS

WIDGET = "application/vnd.jupyter.widget-view+json"


class Kernel:
    """`outputs` are the last cell's. `widgets` has the state of each open widget, by its id."""

    def __init__(self, client):
        self.outputs, self.widgets = [], {}
        self._client, self._displays = client, {}
        self._request, self._is_idle = None, True
        self.printed, self.warned, self.error = "", "", None

    def start(self, code):
        self.outputs, self._is_idle = [], False
        self.printed, self.warned, self.error = "", "", None
        self._request = self._client.execute(code)

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, "Gave up waiting for the kernel."
            self._receive(self._client.get_iopub_msg(timeout=PATIENCE_SECONDS))

    def while_running(self, condition):
        """Wait for something that must come before the cell's end."""
        self.until(lambda: self._is_idle or condition())
        assert not self._is_idle, self.error

    def wait(self, *, error=None):
        self.until(lambda: self._is_idle)
        assert (self.error and self.error["ename"]) == error, self.error
        assert self.warned == ""

    def run(self, code):
        self.start(code)
        self.wait()

    def widget_id(self, index):
        return self.outputs[index][WIDGET]["model_id"]

    def send(self, widget_id, content):
        """As a view does."""
        body = {"comm_id": widget_id, "data": {"method": "custom", "content": content}}
        self._client.shell_channel.send(self._client.session.msg("comm_msg", body))

    def image(self, index):
        return base64.b64decode(self.outputs[index]["image/png"])

    def _receive(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind in ("display_data", "execute_result"):
            self.outputs.append(content["data"])
            self._displays[content.get("transient", {}).get("display_id")] = content["data"]
        elif kind == "update_display_data":
            shown = self._displays[content["transient"]["display_id"]]
            shown.clear()
            shown.update(content["data"])
        elif kind in ("comm_open", "comm_msg"):
            self._hear_widget(content["comm_id"], content["data"], message["buffers"])
        elif kind == "comm_close":
            del self.widgets[content["comm_id"]]
        elif kind == "stream" and content["name"] == "stdout":
            self.printed += content["text"]
        elif kind == "stream":
            self.warned += content["text"]
        elif kind == "error":
            self.error = content
        elif kind == "status" and message["parent_header"].get("msg_id") == self._request:
            self._is_idle = content["execution_state"] == "idle"

    def _hear_widget(self, widget_id, data, buffers):
        state = self.widgets.setdefault(widget_id, {})
        state.update(data["state"])
        for (*parents, key), buffer in zip(data["buffer_paths"], buffers, strict=True):
            holder = state
            for parent in parents:
                holder = holder[parent]
            holder[key] = bytes(buffer)
