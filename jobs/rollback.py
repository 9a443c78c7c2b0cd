"""`memeray rollback` as a Ray job: ray job submit -- python jobs/rollback.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["rollback", *sys.argv[1:]])
