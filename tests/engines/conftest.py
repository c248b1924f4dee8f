"""These tests start real engines, so they are collected only under `isolated`, as `make test-engines` runs them."""

import os

collect_ignore_glob = [] if os.environ.get("SHOAL_ISOLATED") else ["*"]
