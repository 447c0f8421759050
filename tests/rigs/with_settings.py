"""`python with_settings.py SETTINGS YURT ARGUMENT...` is yurt with other values for some constants.

SETTINGS is a JSON object such as {"pools.service.STALE_SECONDS": 5}.
"""

import json
import sys
from importlib import import_module

from yurt.cli.main import main

if __name__ == "__main__":
    for path, value in json.loads(sys.argv[1]).items():
        module, _, name = f"yurt.{path}".rpartition(".")
        assert hasattr(import_module(module), name), path
        setattr(import_module(module), name, value)
    del sys.argv[:2]
    main()
