"""An exported page in Firefox, through geckodriver: Playwright drives only a build of its own."""

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.browser.jupyter import wait_until
from tests.browser.lab_dashboard import COUNT_PIXELS, LIGHT_LINE
from tests.browser.training import Job
from tests.hosts.programs import installed, private_environment


@pytest.fixture
def firefox(tmp_path):
    options = webdriver.FirefoxOptions()
    options.binary_location = str(installed("programs/bin/FirefoxApp/firefox"))
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    options.enable_bidi = True
    libraries = str(installed("programs/lib"))
    service = webdriver.FirefoxService(
        str(installed("programs/bin/geckodriver")),
        env=private_environment(tmp_path, LD_LIBRARY_PATH=libraries),
    )
    with webdriver.Firefox(options, service) as driver:
        errors = []
        driver.script.add_javascript_error_handler(errors.append)
        driver.set_window_size(1400, 900)
        yield driver
        assert errors == []


def test_an_exported_page_draws_zooms_and_changes_tab(firefox, tmp_path, screenshot_path):
    def find(selector):
        return wait_until(lambda: firefox.find_elements(By.CSS_SELECTOR, selector), selector)[0]

    def await_blue(selector):
        count = f"return ({COUNT_PIXELS})(...arguments)"
        wait_until(lambda: firefox.execute_script(count, find(selector), LIGHT_LINE) > 50, selector)

    job = Job()
    with job.watch(show=False) as monitor:
        for _ in range(10):
            job.train(monitor, 20)
    firefox.get(monitor.run.to_html(tmp_path / "run.html").as_uri())
    root = find('.nbmonitor[data-status="finished"][data-step="200"]')
    await_blue('[data-chart="loss"] canvas')

    area = find('[data-chart="loss"] .nbm-area')
    quarter = round(area.size["width"] / 4)
    drag = webdriver.ActionChains(firefox).move_to_element_with_offset(area, -quarter, 0)
    drag.click_and_hold().move_by_offset(2 * quarter, 0).release().perform()
    zoom = wait_until(lambda: root.get_attribute("data-zoom"), "the zoom")
    assert [float(bound) for bound in zoom.split(",")] == pytest.approx([50, 150], abs=5)
    await_blue('[data-chart="loss"] canvas')
    firefox.save_screenshot(screenshot_path)

    for tab in ("Model", "System", "Findings", "Layers"):
        root.find_element(By.XPATH, f'.//*[@role="tab"][starts-with(., "{tab}")]').click()
        find(f'.nbmonitor[data-tab="{tab.lower()}"]')
    find('[role=treeitem][data-name="head.weight"]').click()
    find('[data-tensor="head.weight"]')
    firefox.save_screenshot(screenshot_path.with_suffix(".layers.png"))
