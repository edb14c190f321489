"""Real Chromium, which can reach nothing, and tells what it tried to reach."""

import json

from selenium import webdriver
from selenium.webdriver.chrome.service import Service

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
