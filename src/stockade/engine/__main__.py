"""The engine on the host: `python -I -S __main__.py TASK PATH...`, with its channel as standard input.

TASK is there only for `ps` to show. Each PATH is one that it needs of the host.
"""

import contextlib
import gc
import os
import sys

gc.disable()  # until the engine serves: loading modules makes no garbage
sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))

from stockade.engine.host_mounts import drop_unrelated  # noqa: E402
from stockade.engine.main import serve  # noqa: E402

drop_unrelated(sys.argv[2:])
channel = os.dup(0)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
with contextlib.suppress(ConnectionError):
    serve(channel)
os._exit(0)
