"""Real Chromium, which can reach nothing, and tells what it tried to reach."""

import json
from urllib.parse import parse_qsl

from selenium import webdriver
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.support.select import Select

_FLAGS = (
    *("--headless=new", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
    *("--window-size=1400,900", "--disable-background-networking"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


def chromium(binary, driver):
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in _FLAGS:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    return webdriver.Chrome(options, Service(driver))


def requested(browser):
    """The addresses that were asked for since the last call, other than embedded data."""
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    urls = (e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent"))
    return [url for url in urls if not url.startswith("data:")]


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, out, fragment=""):
        self.browser.get("about:blank")
        requested(self.browser)
        self.url = (out / "report.html").as_uri()
        self.browser.get(self.url + fragment)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.browser.execute_script(script, selector)

    @property
    def rows(self):
        return self.texts("#list tbody th")

    def choose(self, name):
        cell = self.all("#list tbody th")[self.rows.index(name)]
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", cell)
        cell.click()

    def select(self, name, text):
        Select(self.one(f"#{name}")).select_by_visible_text(text)

    def press(self, *keys):
        for key in keys:
            self.browser.switch_to.active_element.send_keys(key)

    def resize(self, width, height=800):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def is_on_screen(self, node):
        """Whole, and with nothing in front of it."""
        script = """const e = arguments[0], box = e.getBoundingClientRect();
        const shows = (x) => e.contains(document.elementFromPoint(x, box.top + box.height / 2));
        return [box.left + 1, box.right - 1].every(shows)"""
        return self.browser.execute_script(script, node)

    def cut_off(self):
        """Describe each element that hides a part of its content without saying so."""
        script = """
        const isSigned = (e) => e.nextElementSibling?.matches(".overflow:not(:empty)");
        const hides = (e) => getComputedStyle(e).overflow !== "visible" &&
          (e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1);
        const juts = (e) => !e.parentElement.closest(".scrolls") &&
          e.getBoundingClientRect().right > document.documentElement.clientWidth + 1;
        const shown = [...document.body.querySelectorAll(":not(svg *, input, select)")]
          .filter((e) => e.checkVisibility());
        const isClipped = (label) => {
          const [a, b] = [label, label.closest("svg")].map((e) => e.getBoundingClientRect());
          return a.left < b.left - 1 || a.right > b.right + 1;
        };
        const report = () => shown.filter((e) => (hides(e) && !isSigned(e)) || juts(e))
          .concat([...document.querySelectorAll("svg text")].filter(isClipped))
          .map((e) => e.cloneNode().outerHTML.slice(0, 100));
        // The signs are written a frame after the layout has settled.
        const after = (frames) => frames
          ? requestAnimationFrame(() => after(frames - 1)) : arguments[0](report());
        after(4);"""
        return self.browser.execute_async_script(script)

    @property
    def place(self):
        return dict(parse_qsl(self.browser.current_url.partition("#")[2]))
