"""Checks one delivery with the Standard Webhooks library: verify_webhook.py SECRET HEADERS_JSON BODY."""

import json
import sys

from standardwebhooks import Webhook

if __name__ == "__main__":
    secret, headers, body = sys.argv[1:]
    Webhook(secret).verify(body, json.loads(headers))
