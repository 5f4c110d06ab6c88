"""Makes the hub requests for one repository, and turns their failures into errors that say what to do."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
from huggingface_hub import constants, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, http_stream_backoff

from warmslot.errors import StartupError
from warmslot.settings import DeviceSettings

if TYPE_CHECKING:
    from httpx2 import Response

_RANGE_REFUSALS = (400, 405, 416, 501)
_LISTING_TIMEOUT_S = 20
_RECHECK_TIMEOUT_S = 2
_RETRIES = 4  # for a 429 or a 5xx, each after the delay that the hub asks for


class NotOnHubError(StartupError):
    """The hub has no such repository, commit or file."""


class Listing(NamedTuple):
    commit: str
    files: list[str]


class _File(msgspec.Struct):
    rfilename: str


class _Repository(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{40}\Z")]
    siblings: list[_File] = []


class HubClient:
    def __init__(self, repo: str, settings: DeviceSettings) -> None:
        self.repo, self._is_offline = repo, settings.source.offline
        mirror = os.environ.get("MODEL_ENDPOINT", "").strip().rstrip("/")
        self.endpoint = mirror or constants.ENDPOINT
        self._endpoint_note = " (which MODEL_ENDPOINT names)" if mirror else ""
        # Other programs use that variable for other things, so it never gets the token that `hf auth login` saved.
        self.token: str | bool | None = settings.source.hf_token or (
            os.environ.get("HF_TOKEN") or False if mirror else None
        )

    def url(self, commit: str, file: str) -> str:
        return hf_hub_url(self.repo, file, revision=commit, endpoint=self.endpoint)

    def headers(self) -> dict[str, str]:
        """Returns a download's headers. They forbid compression, since ranges count the bytes of the file itself."""
        return build_hf_headers(token=self.token) | {"Accept-Encoding": "identity"}

    def listing(self, commit: str = "", *, is_patient: bool = True) -> Listing:
        """Lists a commit, or else the newest one. Unless `is_patient`, it times out early and does not retry."""
        url = f"{self.endpoint}/api/models/{self.repo}" + (f"/revision/{commit}" if commit else "")
        with self.requesting():
            response = http_backoff(
                "GET",
                url,
                headers=build_hf_headers(token=self.token),
                timeout=_LISTING_TIMEOUT_S if is_patient else _RECHECK_TIMEOUT_S,
                max_retries=_RETRIES if is_patient else 0,
                retry_on_exceptions=(),
            )
            hf_raise_for_status(response)
            found = msgspec.json.decode(response.content, type=_Repository)
        return Listing(found.sha, [entry.rfilename for entry in found.siblings])

    def read_range(self, commit: str, file: str, start: int, stop: int) -> tuple[bytes, int | None]:
        """Returns the bytes, and the file's size if known. Without range support, the download is cut off at `stop`."""
        get = partial(http_stream_backoff, "GET", self.url(commit, file), timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        with self.requesting():
            with get(headers=self.headers() | {"Range": f"bytes={start}-{stop - 1}"}) as response:
                if response.status_code not in _RANGE_REFUSALS:
                    return _part_of(response, start, stop)
            with get(headers=self.headers()) as response:
                return _part_of(response, start, stop)

    @contextmanager
    def requesting(self) -> Iterator[None]:
        """Surrounds every request, and turns its failure into a StartupError."""
        if self._is_offline or constants.is_offline_mode():
            raise StartupError("it is not in the cache, and --offline or HF_HUB_OFFLINE is set")
        try:
            yield
        except StartupError:
            raise
        except errors.GatedRepoError as error:
            raise StartupError(
                "the repository is gated; accept its terms on the hub, then pass --hf-token or set HF_TOKEN"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise NotOnHubError(
                f"the hub{self._endpoint_note} has no such repository, or it is private and needs --hf-token"
            ) from error
        except errors.HfHubHTTPError as error:
            status, url = error.response.status_code, error.response.url.copy_with(query=None)  # a query may be signed
            kind = NotOnHubError if status == 404 else StartupError
            raise kind(f"the hub{self._endpoint_note} answered {status} for {url}") from error
        except Exception as error:  # errors of the HTTP client, the transfer library and the disk share no base class
            cause = str(error) or repr(error)
            raise StartupError(f"cannot download from {self.endpoint}{self._endpoint_note}: {cause}") from error


def _part_of(response: "Response", start: int, stop: int) -> tuple[bytes, int | None]:
    hf_raise_for_status(response)
    is_range = response.status_code == 206
    first, data = start if is_range else 0, bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if first + len(data) >= stop:
            break
    size = re.search(r"\d+$", response.headers.get("Content-Range" if is_range else "Content-Length", ""))
    return bytes(data[start - first : stop - first]), int(size[0]) if size else None
