import sys

from fastctc.train.command import main

sys.exit(main())
