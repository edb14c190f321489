"""Calls GitHub's REST API, and deals with paging, rate limits and retries."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import requests

from mm_conformance.errors import ConformanceError
from mm_conformance.reports.escape import shorten
from mm_conformance.version import VERSION

_ATTEMPTS = 4
_TIMEOUT_SECONDS = 20
# The total wait between retries is limited, since the job may be holding an accelerator meanwhile.
_LONGEST_WAIT_SECONDS = 200


class ApiError(ConformanceError):
    """A call to GitHub has failed.

    `status` is the HTTP status if GitHub rejected the call for good. It is None for any other
    failure, as when the retries after a server error or a rate limit have run out.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether GitHub answered 403 or 404, which may mean that the token lacks a permission."""
        # GitHub answers 404 where a token may not even see the thing.
        return self.status in (403, 404)


class Api:
    """A client of GitHub's REST API that retries after server errors and rate limits."""

    def __init__(self, url: str, token: str, sleep: Callable[[float], None] = time.sleep) -> None:
        self.sleep = sleep
        self._url = url
        self._token = token
        self._waited = 0.0

    def call(self, method: str, path: str, body: object = None, *, appends: bool = False) -> Any:
        """Send one request, and return the reply's JSON, or None if the reply is empty.

        A failure raises `ApiError`, after any retries. Set `appends` for a request that would add
        its content twice if it were sent twice. Such a request is not retried if it may have taken
        effect.
        """
        return _decoded(self._send(method, self._url + path, body, appends=appends))

    def pages(self, path: str, key: str | None = None, **query: str) -> Iterator[Any]:
        """GET the list at `path`, with the URL parameters `query`, and yield all its pages' items.

        If each reply is an object rather than a list, `key` names the field that holds the items.
        """
        response = self._send("GET", self._url + path, query={**query, "per_page": "100"})
        while True:
            page = _decoded(response)
            yield from page[key] if key else page
            following = response.links.get("next", {}).get("url")
            if not following:
                return
            if not following.startswith(self._url + "/"):
                raise ApiError("the next page is at another address, which gets no token")
            response = self._send("GET", following)

    def _send(
        self,
        method: str,
        url: str,
        body: object = None,
        query: dict[str, str] | None = None,
        *,
        appends: bool = False,
    ) -> requests.Response:
        attempt = 0
        while True:
            try:
                response = requests.request(
                    method,
                    url,
                    params=query,
                    json=body,
                    headers={
                        "Accept": "application/vnd.github+json",
                        "User-Agent": f"mm-conformance/{VERSION}",
                    },
                    # An entry in ~/.netrc would override the token if it were among `headers`.
                    auth=self._authorise,
                    timeout=_TIMEOUT_SECONDS,
                    # A redirected POST becomes a GET, which succeeds without posting.
                    allow_redirects=False,
                )
            except requests.RequestException as error:
                problem = f"no answer from {self._url} ({type(error).__name__})"
                delay = 2.0**attempt
                is_unsure = True
            else:
                is_unsure = response.status_code >= 500
                if response.status_code < 300:
                    return response
                problem = f"{response.status_code} {_message(response)}"
                if (wait := _retry_delay(response, attempt)) is None:
                    raise ApiError(problem, response.status_code)
                delay = wait
            if appends and is_unsure:
                raise ApiError(f"{problem}; some annotations may be missing")
            attempt += 1
            if attempt == _ATTEMPTS or self._waited + delay > _LONGEST_WAIT_SECONDS:
                raise ApiError(f"{problem}; try again later")
            self._waited += delay
            self.sleep(delay)

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request


def _retry_delay(response: requests.Response, attempt: int) -> float | None:
    """Return the seconds to wait before retrying after a server error or a rate limit.

    Return None for any other failure, which is not retried. `attempt` counts from 0, and each
    attempt doubles the wait unless GitHub names one.
    """
    status, headers = response.status_code, response.headers
    if status >= 500:
        return 2.0**attempt
    if status not in (403, 429):
        return None
    if (seconds := headers.get("retry-after", "")).isdecimal():
        return float(seconds)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(int(reset) - time.time(), 0) + 1
    if status == 429 or "rate limit" in _message(response).lower():
        return 60 * 2.0**attempt
    return None


def _message(response: requests.Response) -> str:
    try:
        return shorten(str(response.json()["message"]), 200)
    except (ValueError, KeyError, TypeError):
        return response.reason


def _decoded(response: requests.Response) -> Any:
    try:
        return response.json() if response.content else None
    except ValueError:
        raise ApiError("the reply is not JSON; check GITHUB_API_URL") from None
