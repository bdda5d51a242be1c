"""Keys and passwords: what they look like, and text without them."""

import os
import re

PLACEHOLDER = "<SECRET>"
# Every repeat is bounded or anchored, so that a long line costs linear time.
KNOWN_KEYS = (
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=:,\\-]{1,8000}?-----END [A-Z ]{0,20}PRIVATE KEY-----"
    r"|(?<![\w-])(?:(?:AKIA|ASIA)[A-Z0-9]{16}\b|gh[pousr]_\w{36,}|github_pat_\w{22,}|glpat-[\w-]{20,}"
    r"|sk-(?=[\w-]{0,40}\d)[\w-]{20,}|[sr]k_(?:live|test)_\w{16,}|xox[abprs]-[\w-]{10,}|AIza[\w-]{35}"
    r"|hf_[A-Za-z0-9]{30,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,})"
)
# Each names what comes before the secret, which stays.
GIVEN_AWAY = (
    r"\b((?:https?|s?ftp|s3):/|\w{1,20}://)(?!/)[^\s/:@]*:[^\s/]+(?=@)",  # a path has only one of a URL's slashes
    r"(?i)([?&][\w-]{0,30}(?:token|key|secret|password|sig|signature|credential)=)[^\s&'\"]+",
    r"(?i)((?:password|secret|api_key)['\"\]]{0,2} ?[=:] ?['\"])[^\s'\"]+",
    r"(?i)((?:key|token)\W{1,6})[0-9a-f]{40}\b",  # W&B's older keys have no prefix
    r"()\bwandb_v1_\w{20,}",
)
SECRET_VARIABLE = re.compile(r"(TOKEN|API_KEY|ACCESS_KEY|SECRET|PASSWORD)$")
SHORTEST_VARIABLE = 16  # a shorter value may be an ordinary word


def redacted(text: str) -> str:
    """For whatever is logged or recorded."""
    for name, value in os.environ.items():
        if len(value) >= SHORTEST_VARIABLE and SECRET_VARIABLE.search(name):
            text = text.replace(value, PLACEHOLDER)
    for pattern in GIVEN_AWAY:
        text = re.sub(pattern, rf"\1{PLACEHOLDER}", text)
    return re.sub(KNOWN_KEYS, PLACEHOLDER, text)
