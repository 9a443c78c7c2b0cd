"""`memeray matrix` as a Ray job: ray job submit -- python jobs/matrix.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["matrix", *sys.argv[1:]])
