"""Takes credentials out of a message that may quote a URL."""

import re

# Up to the last "@", since a password that is not percent-encoded can hold any character.
_USER_INFO = re.compile(
    r"(\b[A-Za-z][A-Za-z0-9+.-]{0,30}:/{1,2})(?!/)(?:[\w.-]*:(?![0-9]+\b|PORT).*|\S+)@"
)
_WITH_NO_SCHEME = re.compile(r"(?<![^\s'\"=(])[\w.-]*:(?!/)\S+@(?=[\w.\[\]:-]+:[0-9]+)")
_PASSWORD_OPTION = re.compile(r"([?&]\w*password=)[^\s&]*?(?=['\"]?[.:,]?(?:\s|$)|&)")


def without_credentials(message: str) -> str:
    message = _PASSWORD_OPTION.sub(r"\1***", message)
    return _WITH_NO_SCHEME.sub("***@", _USER_INFO.sub(r"\1***@", message))
