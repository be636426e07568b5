"""Let these tests import the shared programs, also when they run on their own."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
