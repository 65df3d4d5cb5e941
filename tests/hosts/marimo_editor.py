"""A notebook in `marimo edit`, driven through its real front end."""

import textwrap

from playwright.sync_api import expect

from tests.browser.jupyter import wait_until
from tests.browser.lab_dashboard import Dashboard

IMPORTS = """
import nbmonitor
from tests.browser.training import Job, until_released
print("IMPORTED".lower())
"""


def write_notebook(folder, cells):
    """The first of `cells` has index 1, after the imports."""
    source = "import marimo\n\napp = marimo.App(width='full')\n"
    for cell in (IMPORTS, *cells):
        body = textwrap.indent(textwrap.dedent(cell).strip(), "    ")
        source += f"\n\n@app.cell\ndef _():\n{body}\n    return\n"
    file = folder / "notebook.py"
    file.write_text(source)
    return file


class Editor:
    def __init__(self, page, folder):
        self.page, self.folder = page, folder

    def cell(self, index):
        return self.page.locator("[data-status]:has(.marimo-cell)").nth(index)

    def dashboards(self, index):
        return self.cell(index).locator(".nbmonitor")

    def dashboard(self, index):
        return Dashboard(self.cell(index))

    def start(self, index):
        """Run a cell, with what it needs and what needs it."""
        cell = self.cell(index)
        cell.locator(".cm-content").first.focus()
        self.page.keyboard.press("ControlOrMeta+Enter")

    def run_imports(self):
        """marimo refuses to run a cell until its kernel is ready, and shows no sign of that."""

        def has_begun():
            if not self.cell(0).locator(".marimo-cell.needs-run").count():
                return True
            self.start(0)
            return False

        expect(self.cell(0).locator(".marimo-cell.needs-run")).to_be_visible()
        wait_until(has_begun, "marimo's kernel")
        self.wait(0, "imported")

    def wait(self, index, text):
        """Until the cell has ended, showing this."""
        expect(self.cell(index)).to_contain_text(text)
        expect(self.cell(index)).to_have_attribute("data-status", "idle")

    def release(self):
        (self.folder / "release").touch()

    def interrupt(self):
        self.page.get_by_test_id("interrupt-button").click()
