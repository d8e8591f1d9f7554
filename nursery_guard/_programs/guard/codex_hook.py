"""The program that Codex runs as a hook. It passes the event to the guard, and prints the answer.

It is run by its path, and imports nothing of ours, since that would take most of a second.
"""

import http.client
import sys
from urllib.parse import urlsplit


def main() -> None:
    url = urlsplit(sys.argv[1])
    connection = http.client.HTTPConnection(url.netloc)
    try:
        connection.request("POST", url.path, sys.stdin.buffer.read())
        response = connection.getresponse()
        if response.status != 200:
            raise http.client.HTTPException
        sys.stdout.buffer.write(response.read())
    except (OSError, http.client.HTTPException):
        sys.exit("nursery-guard does not answer, so this is refused.")


if __name__ == "__main__":
    main()
