"""Fetch an http(s) URL that a stranger chose, without letting it reach into our own network."""

import asyncio
import ipaddress
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import httpx

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.data_urls import too_large
from whimbrel.prompts.settings import PromptSettings

_MAX_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
# No compression, so that the cap on bytes is a cap on memory.
_HEADERS = {"User-Agent": "whimbrel (media fetcher)", "Accept-Encoding": "identity"}
# A stranger's name server may take its time, and must not hold the threads that the event loop lends to everyone.
_lookups = ThreadPoolExecutor(16, "whimbrel-lookup")


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        inner = (
            ipaddress.IPv4Address(parsed.packed[-4:]) if parsed in _NAT64 else parsed.ipv4_mapped or parsed.sixtofour
        )
        if inner is None and parsed not in _GLOBAL_UNICAST:
            return False
        parsed = inner or parsed
    return parsed.is_global and not parsed.is_multicast


async def fetch(address: str, settings: PromptSettings) -> bytes:
    try:
        async with asyncio.timeout(settings.media_timeout_seconds):
            url = httpx.URL(address.strip())
            for _ in range(_MAX_REDIRECTS + 1):
                answer = await _get(url, settings)
                if isinstance(answer, bytes):
                    return answer
                url = url.join(answer)
    except RequestError:
        raise
    except TimeoutError:
        raise RequestError(
            f"The URL was not fetched within {settings.media_timeout_seconds:g} seconds (--media-timeout-seconds)."
        ) from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise RequestError(f"The URL cannot be fetched ({str(error) or type(error).__name__:.200}).") from None
    raise RequestError(f"The URL redirects more than {_MAX_REDIRECTS} times.")


async def _get(url: httpx.URL, settings: PromptSettings) -> bytes | str:
    """The body, or where a redirect leads."""
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise RequestError(f"{str(url)!r:.200} is not a valid http(s) URL.")
    host = url.raw_host.decode()
    look_up = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    found = await asyncio.get_running_loop().run_in_executor(_lookups, look_up)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not settings.allow_private_media and not all(map(is_public, addresses)):
        raise RequestError(f"{url.host} is a private address, which is fetched only with --allow-private-media.")
    verify = await asyncio.to_thread(_certificates)
    # We connect to the very address that was checked: neither a second look-up nor a proxy may choose another.
    async with httpx.AsyncClient(verify=verify, trust_env=False, timeout=None) as client:
        for address in addresses:
            is_last = address == addresses[-1]
            try:
                async with client.stream(
                    "GET",
                    url.copy_with(host=address),
                    headers=_HEADERS | {"Host": url.netloc.decode()},
                    extensions={"sni_hostname": host},
                    timeout=httpx.Timeout(None, connect=None if is_last else settings.media_timeout_seconds / 4),
                ) as response:
                    return await _read(response, settings.max_media_bytes)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if is_last:
                    raise
    raise RequestError(f"{url.host} has no address.")


async def _read(response: httpx.Response, max_bytes: int) -> bytes | str:
    if response.has_redirect_location:
        return response.headers["location"]
    if not response.is_success:
        raise RequestError(f"The URL answered with status {response.status_code}.")
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise too_large(max_bytes)
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > max_bytes:
            raise too_large(max_bytes)
    return bytes(body)


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
