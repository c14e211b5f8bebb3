import sys

from hwdetect.cli import script

sys.exit(script())
