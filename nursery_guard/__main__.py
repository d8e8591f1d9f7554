import sys

from nursery_guard._app.cli import main

sys.exit(main())
