"""Headers as people type them, in an option or a cell."""

from retryledger.domain.errors import InvalidInput


def headers_of(lines: list[str]) -> dict[str, str]:
    """From lines such as `Name: value`."""
    headers: dict[str, str] = {}
    for text in lines:
        name, colon, value = text.partition(":")
        if not colon:
            raise InvalidInput('write a header as "Name: value"')
        name = name.strip().lower()
        headers[name] = f"{headers[name]}, {value.strip()}" if name in headers else value.strip()
    return headers
