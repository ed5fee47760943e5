"""What a string's `format` means, as a regex that Rust and Python read alike. Rare spellings are left out."""

# llguidance has its own regexes for these, but only for JSON strings that are values.
BUILT_IN = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")

_HEX = "[0-9a-fA-F]"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"
_DATE = f"[0-9]{{4}}-{_DAY}"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_MINUTE})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_EMAIL = rf"[a-zA-Z0-9_%+'-]+(?:\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(?:\.{_LABEL})+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_URI_CHARACTER = f"(?:[a-zA-Z0-9._~:/?@!$&'()*+,;=-]|%{_HEX}{{2}})"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_CHARACTER}+(?:#{_URI_CHARACTER}*)?"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address."""
    if most == 0:
        return ""
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?"


_IPV6 = "(?:{})".format("|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]))
_IPV4_NETWORK = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_NETWORK = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"

REGEXES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(),
    "uri": _URI,
    # pydantic's, zod's and OpenAPI's own
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    **dict.fromkeys(("url", "multi-host-uri"), _URI),
    **dict.fromkeys(("ipv4network", "ipv4interface"), _IPV4_NETWORK),
    **dict.fromkeys(("ipv6network", "ipv6interface"), _IPV6_NETWORK),
    **dict.fromkeys(("ipvanynetwork", "ipvanyinterface"), f"{_IPV4_NETWORK}|{_IPV6_NETWORK}"),
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "name-email": f"{_EMAIL}|[a-zA-Z][a-zA-Z ]* <{_EMAIL}>",
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "jwt": r"[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]*",
}
