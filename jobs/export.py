"""`memeray export` as a Ray job: ray job submit -- python jobs/export.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
