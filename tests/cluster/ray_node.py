"""`ray start`, without the head's dashboard process.

Even with the dashboard and usage statistics off, that process asks cloud metadata addresses where it runs, and
reports that statistics are off. Tests talk to nothing beyond loopback, and actors do not need it.
"""

from unittest import mock

from ray._private.node import Node
from ray.scripts.scripts import main

if __name__ == "__main__":
    with mock.patch.object(Node, "start_api_server"):  # raises, should Ray ever rename it
        main()
