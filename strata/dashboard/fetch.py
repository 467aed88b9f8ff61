"""Asks a server for what `strata status` shows."""

from __future__ import annotations

import asyncio
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from stages.errors import StrataError
from strata.dashboard.status import Status
from strata.settings import SettingsError

_WAIT_SECONDS = 15  # the server itself waits 5 for a silent stage


class StatusError(StrataError):
    """The server gave no status."""


class Setting(Struct, frozen=True):
    requested: Any
    effective: Any
    source: str
    reason: str | None


class ConfigReport(Struct, frozen=True):
    argv: list[str]
    fingerprint: str
    settings: dict[str, Setting]
    notices: list[str]


class _Cause(Struct):
    message: str


class _Refusal(Struct):
    error: _Cause


def fetch(url: str, api_key: str | None) -> tuple[Status, ConfigReport]:
    if api_key and not api_key.isprintable():
        raise SettingsError("--api-key has a line break or another control character in it")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return asyncio.run(_fetch(url.rstrip("/").removesuffix("/v1"), headers))


async def _fetch(base: str, headers: dict[str, str]) -> tuple[Status, ConfigReport]:
    timeout = aiohttp.ClientTimeout(_WAIT_SECONDS)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
        try:
            status = await _get(session, f"{base}/v1/status", Status)
            return status, await _get(session, f"{base}/v1/config", ConfigReport)
        except msgspec.DecodeError as error:
            raise StatusError(f"{base} does not answer as Strata does: {error}") from None
        except (ValueError, aiohttp.NonHttpUrlClientError):
            raise SettingsError("--url needs an address such as http://127.0.0.1:8080") from None
        except TimeoutError:
            raise StatusError(f"no answer from {base} in {_WAIT_SECONDS} s") from None
        except aiohttp.ClientError as error:
            raise StatusError(f"no answer from {base}: {error}") from None


async def _get[T](session: aiohttp.ClientSession, url: str, kind: type[T]) -> T:
    async with session.get(url, allow_redirects=False) as response:
        body = await response.read()
    if response.status == 401:
        raise StatusError(f"{url} needs the server's key: give --api-key, or set STRATA_API_KEY")
    if response.status != 200:
        cause = msgspec.json.decode(body, type=_Refusal).error.message
        raise StatusError(f"{url} answered {response.status}: {cause}")
    return msgspec.json.decode(body, type=kind)
