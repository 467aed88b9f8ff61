"""Who may talk to the server."""

from __future__ import annotations

import ipaddress
import secrets
from urllib.parse import urlsplit

from aiohttp import web


def check_local(http: web.Request, own_name: str) -> None:
    """Keeps web pages off a loopback server, whether they call it outright or rebind a name."""
    if not _is_local(f"//{http.headers.get('Host', 'localhost')}", own_name):
        raise web.HTTPForbidden(text="the Host header must name localhost or a loopback address")
    if "Origin" in http.headers and not _is_local(http.headers["Origin"], own_name):
        raise web.HTTPForbidden(text="requests from this Origin are not allowed")


def _is_local(url: str, own_name: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host in ("localhost", own_name.lower()) or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_key(http: web.Request, api_key: str) -> None:
    scheme, _, bearer = http.headers.get("Authorization", "").partition(" ")
    offered = (
        bearer.strip() if scheme.lower() == "bearer" else "",
        http.headers.get("X-Api-Key", ""),
    )
    if not any(secrets.compare_digest(_raw(key), _raw(api_key)) for key in offered):
        raise web.HTTPUnauthorized(
            text="the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
