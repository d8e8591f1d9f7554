import sys

from nursery_guard._cli import main

sys.exit(main())
