import sys

from instrument._cli import main

sys.exit(main())
