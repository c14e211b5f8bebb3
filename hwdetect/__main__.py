import sys

from hwdetect.cli import main

sys.exit(main())
