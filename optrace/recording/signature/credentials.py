"""Recognising credentials, such as API keys and passwords, by the names under which a program keeps them."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from optrace.model.nodes import WITHHELD_CREDENTIAL

# These patterns match a name that is spelled as lower-case words with `_` between them.
_KINDS_OF_KEY = (
    "access|account|admin|anthropic|api|app|auth|aws|azure|client|consumer|decryption|deploy|encryption|gcp|hf|hmac"
    "|licen[cs]e|master|openai|private|secret|service|session|shared|sign|signing|ssh|subscription|wandb"
)
_CREDENTIAL_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credential|cookie|authori[sz]ation)s?(_|$)"
    r"|(^|_)(auth|bearer|creds|dsn|jwt|oauth|pwd|connection_string|(db|smtp|user)_pass)$"
    rf"|(^|_)(\w*api|{_KINDS_OF_KEY})_?keys?(_|$)"
    r"|(access|api|auth|bearer|hf|refresh)_?tokens?(_|$)"
    r"|token(_str|_string|_value)?$"
)
# Names such as `pad_token` are not credentials. In a language model, such a token is a word of the vocabulary.
_VOCABULARY_NAME = re.compile(
    r"(^|_)(audio|blank|bo[a-z]|cls|continuation|current|delimiter|end|eo[a-z]|first|image|img|language|last|mask"
    r"|middle|new|next|pad|padding|per|placeholder|prefix|prev|sep|special|start|stop|suffix|unk|video|vision)_?token$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# This finds `name=value`, `"name": "value"` or `--name value` in a text. It matches the value with a look-ahead, so
# that the search goes on inside the value. A value such as a URL may contain another such pair.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?:--(?P<option>[\w.-]{1,64})\s+|(?P<name>[\w.-]{1,64})["']?\s{0,2}[=:]\s{0,2})"""
    r"""(?=b?(?P<value>"[^"]{1,4096}|'[^']{1,4096}|(?:Basic |Bearer |Token )?[^\s"',;&]{1,4096}))"""
)
# This finds the login in a URL such as `https://me:abc@host`, and the token in `Bearer abc`.
_UNNAMED_CREDENTIAL = re.compile(r"://(?P<login>[^/@\s]{1,4096})@|\bBearer (?P<token>[\w.~+/=-]+)")

_MIN_SEARCHED_LENGTH = 4  # characters; a shorter credential would be found in unrelated texts by chance


@lru_cache(4096)
def is_credential_name(name: str) -> bool:
    """Return whether a name is like `api_key`, `hfToken` or `X-Auth`, and not like `key` or `pad_token`."""
    spelling = "_".join(_WORD.findall(name)).lower()
    return bool(_CREDENTIAL_NAME.search(spelling)) and not _VOCABULARY_NAME.search(spelling)


def credentials_in(text: str) -> list[str]:
    """Return the credentials that a text labels as such: `token=abc`, `Bearer abc` or `https://me:abc@host`."""
    credentials = []
    if "=" in text or ":" in text or "--" in text:  # the pattern is slow on long texts
        for match in _NAMED_VALUE.finditer(text):
            if is_credential_name(match["option"] or match["name"]):
                credentials.append(match["value"].lstrip("\"'"))
    if "://" in text or "Bearer " in text:
        credentials += [match["login"] or match["token"] for match in _UNNAMED_CREDENTIAL.finditer(text)]
    return credentials


def has_credential(text: str, known: Iterable[str]) -> bool:
    """Return whether a text has a labelled credential, as in `token=abc`, or contains a `known` credential."""
    if any(len(credential) >= _MIN_SEARCHED_LENGTH and credential in text for credential in known):
        return True
    return bool(credentials_in(text))


def hide_credentials(message: str, known: Iterable[str]) -> str:
    """Return the message with `***` in place of each credential.

    That covers labelled credentials, as in `token=abc`, the `known` ones, and the values of environment variables whose
    names are like a credential's.
    """
    # PWD is the working directory, and not a password.
    from_environment = [value for name, value in os.environ.items() if is_credential_name(name) and name != "PWD"]
    searched = [credential for credential in (*known, *from_environment) if len(credential) >= _MIN_SEARCHED_LENGTH]
    escaped = [repr(credential)[1:-1] for credential in searched]
    for credential in sorted({*searched, *escaped, *credentials_in(message)}, key=len, reverse=True):
        message = message.replace(credential, "***")
    return message


def without_credentials(data: Any, is_under_credential_name: bool = False) -> Any:
    """Return JSON data with a marker in place of each string that has a credential, or a key such as "token"."""
    if isinstance(data, dict):
        return {
            name: without_credentials(item, is_under_credential_name or is_credential_name(str(name)))
            for name, item in data.items()
        }
    if isinstance(data, list | tuple):
        return [without_credentials(item, is_under_credential_name) for item in data]
    if isinstance(data, str) and (is_under_credential_name or credentials_in(data)):
        return f"<{WITHHELD_CREDENTIAL}>"
    return data
