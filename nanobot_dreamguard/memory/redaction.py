"""Replaces keys in a vendor's own format, and private key blocks. Nothing else is a secret."""

import re

REDACTED = "[redacted]"

_VENDOR_KEY = re.compile(
    r"(?<![\w-])(?:"
    r"sk-(?:ant|proj|or|svcacct|admin)-(?=[a-zA-Z_-]{0,60}\d)[\w-]{20,}+"  # Anthropic, OpenAI
    r"|(?:sk-|xai-|gsk_|hf_|npm_|gh[pousr]_)[A-Za-z0-9]{30,}+"
    r"|[sr]k_(?:live|test)_[A-Za-z0-9]{20,}+"  # Stripe
    r"|(?:github_pat_|glpat-|xox[abprs]-|pypi-AgE|tvly-)(?=[a-zA-Z_-]{0,60}\d)[\w-]{20,}+"
    r"|A[KS]IA[0-9A-Z]{16}\b"  # AWS
    r"|AIza[\w-]{35}"  # Google
    r"|SG\.[\w-]{22}\.[\w-]{43}"  # SendGrid
    r"|\d{8,10}:AA[\w-]{33}"  # Telegram
    r")",
    re.ASCII,
)
#: The header, at least one line of base64, and the footer unless the block was truncated.
_PRIVATE_KEY_BLOCK = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----"
    r"(?:\s++[\w-]{1,20}: [^\n]{1,80})*+(?:(?:\s|\\n)*+[A-Za-z0-9+/=]{16,}+)++"
    r"(?:(?:\s|\\n)*+(?:[A-Za-z0-9+/=]{1,15}+(?:\s|\\n)*+){0,2}-----END [A-Z0-9 ]{0,40}-----)?"
)


def redact_secrets(text: str, existing_text: str = "") -> str:
    """A secret that the file's `existing_text` already holds is the user's choice, and stays."""

    def replace_secret(match: re.Match[str]) -> str:
        return match[0] if match[0] in existing_text else REDACTED

    return _VENDOR_KEY.sub(replace_secret, _PRIVATE_KEY_BLOCK.sub(replace_secret, text))
