import sys

from compatshim.cli import main

sys.exit(main())
